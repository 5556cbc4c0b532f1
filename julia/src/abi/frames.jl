# fatou-ignore-file discouraged-function: this file owns a C ABI

"""
What running functions hold, read as Julia's collector reads it: from the chain of frames that `JL_GC_PUSH`
and compiled code keep for each task. A frame is a count, the frame before it, and the roots.
"""
module Frames

const Word = Ptr{UInt}
const SMALL_TAGS = 64 << 4 # values below this stand for types

top_of_chain() = @ccall jl_get_pgcstack()::Word

"Whether `task` is suspended, and no other thread can resume it while it is read."
function is_readable(task::Task)
    is_ours = task.sticky && Threads.threadid(task) == Threads.threadid()
    is_suspended = task !== current_task() && istaskstarted(task) && !istaskdone(task)
    # A task whose stack is copied away when it sleeps has no frames at their addresses.
    return is_ours && is_suspended && has_own_stack(task)
end

function has_own_stack(task::Task)
    bounds = [Ref{UInt}(0) for _ in 1:4]
    @ccall jl_active_task_stack(
        task::Any,
        bounds[1]::Ref{UInt},
        bounds[2]::Ref{UInt},
        bounds[3]::Ref{UInt},
        bounds[4]::Ref{UInt},
    )::Cvoid
    return bounds[1][] <= UInt(first_frame(task)) < bounds[2][]
end

function first_frame(task::Task)
    offset = UInt(top_of_chain()) - UInt(pointer_from_objref(current_task()))
    return Word(GC.@preserve task unsafe_load(Word(pointer_from_objref(task)) + offset))
end

"The values that the frames of `task` hold. The caller's own are among them."
@noinline function roots(task::Task)
    found = Any[]
    frame = first_frame(task)
    task === current_task() &&
        (frame = Word(unsafe_load(frame, 2))) # not this one, which changes
    while frame != C_NULL
        header = unsafe_load(frame)
        i = 0
        while (i += 1) <= header >> 2
            root = unsafe_load(frame, 2 + i)
            isodd(header) && (root = unsafe_load(Word(root)))
            isodd(root) && (i += 1) # a finalizer's object, and then a C function
            is_value(root) && push!(found, unsafe_pointer_to_objref(Ptr{Cvoid}(root)))
        end
        frame = Word(unsafe_load(frame, 2))
    end
    return found
end

function is_value(root::UInt)
    root >= SMALL_TAGS && root & 3 == 0 || return false
    return unsafe_load(Word(root), 0) & ~UInt(15) != @ccall jl_get_buff_tag()::UInt
end

end
