# When Python is first, Julia prints through `sys.stdout` and `sys.stderr`. Its output then keeps its
# order with Python's, follows a redirection, shows in a notebook, and lets the GIL go while a pipe
# is full.

struct PythonStream <: IO
    name::Symbol
    original::IO
end

# A thread without the GIL leaves its text here, since the GIL's holder may be waiting for that
# thread. A task on the main thread passes it on, or else the next return to Python does.
const UNSENT = (
    lock = Threads.SpinLock(),
    texts = Tuple{PythonStream, String}[],
    event = Base.Event(true),
)

function print_through_python()
    for name in (:stdout, :stderr)
        setglobal!(Base, name, PythonStream(name, getglobal(Base, name)))
    end
    replace!(x -> x isa TextDisplay ? TextDisplay(stdout) : x, displays)
    @async while true
        wait(UNSENT.event)
        deliver_quietly()
    end
    return nothing
end

"""
The top-level `ex`, with Julia's own `stderr` put back while it loads packages. The loader runs in a
world from before this file's methods, and could not report a precompilation or its failure.
"""
function for_the_loader(ex)
    Meta.isexpr(ex, :toplevel) && return Expr(:toplevel, map(for_the_loader, ex.args)...)
    Meta.isexpr(ex, (:using, :import)) && return :($load_packages($(QuoteNode(ex))))
    is_include = Meta.isexpr(ex, :call, 2) && ex.args[1] === :include
    return is_include ? :($(Base.include)($for_the_loader, Main, $(ex.args[2]))) : ex
end

function load_packages(ex::Expr)
    stream = stderr
    setglobal!(Base, :stderr, stream isa PythonStream ? stream.original : stream)
    try
        return Core.eval(Main, ex)
    finally
        setglobal!(Base, :stderr, stream)
    end
end

function send(stream::PythonStream, text::String)
    @lock UNSENT.lock push!(UNSENT.texts, (stream, text))
    return PYTHON.finished || can_enter() ? deliver() : notify(UNSENT.event)
end

function deliver()
    take_next() = isempty(UNSENT.texts) ? nothing : popfirst!(UNSENT.texts)
    while (next = @lock UNSENT.lock take_next()) !== nothing
        stream, text = next
        pass_on() = CPython.Py_DecRef(call(:write_output, String(stream.name), text))
        can_enter() ? guarded(pass_on) : write(stream.original, text)
    end
    return nothing
end

"For text whose writer has gone on, and cannot be told that the stream is broken."
function deliver_quietly()
    isempty(UNSENT.texts) && return nothing
    try
        deliver()
    catch err
        err isa InterruptException && CPython.PyErr_SetInterrupt()
    end
    return nothing
end

# What `print` writes between these two is sent in one piece. A real lock could be held by a thread
# that waits for the GIL.
function Base.lock(stream::PythonStream)
    push!(get!(Vector{IOBuffer}, task_local_storage(), stream), IOBuffer())
    return nothing
end

function Base.unlock(stream::PythonStream)
    write(stream, take!(pop!(task_local_storage(stream)::Vector{IOBuffer})))
    return nothing
end

function Base.unsafe_write(stream::PythonStream, bytes::Ptr{UInt8}, count::UInt)
    open = get(task_local_storage(), stream, ())
    isempty(open) || return unsafe_write(last(open), bytes, count)
    # fatou-ignore discouraged-function: Base's writers hand over a pointer
    count == 0 || send(stream, unsafe_string(bytes, count))
    return Int(count)
end

Base.write(stream::PythonStream, byte::UInt8) = write(stream, [byte])
Base.flush(stream::PythonStream) = (send(stream, ""); nothing)
Base.isopen(::PythonStream) = true
Base.iswritable(::PythonStream) = true
Base.displaysize(stream::PythonStream) = displaysize(stream.original)
Base.get(stream::PythonStream, key, default) = get(stream.original, key, default)

function (redirect::RedirectStdStream)(stream::PythonStream)
    redirect(stream.original)
    return setglobal!(Base, redirect.unix_fd == 1 ? :stdout : :stderr, stream)
end
