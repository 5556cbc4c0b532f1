# Taking all of an update's norms with one wait for the device. The update is traced twice: first as a
# rehearsal, whose writes are never made, and then with the answers. So it must have no other effect,
# and no norm may depend on another.

struct Rehearsal
    backlog::Backlog
    questions::Vector{
        Any,
    } # a program and its `p`, or `nothing` for one that cannot be asked ahead
end

"Return `f()`. Each `norm_ahead` in it has the answer to the same call in `rehearse(backlog)`."
function with_norms_ahead(f, rehearse)
    own_backlog() === nothing || return f()
    answers = postponing(; is_update = false) do backlog
        backlog.before_landing = () -> error("the writes of a rehearsal must not be made")
        rehearsal = Rehearsal(backlog, [])
        task_local_storage(() -> rehearse(backlog), :PyBridge_norms, rehearsal)
        found = answers_to(rehearsal)
        guarded(() -> cancel!(backlog))
        found
    end
    return task_local_storage(f, :PyBridge_norms, answers)
end

"""
The `p`-norm of an array or a broadcast, or `nothing` if the caller must compute it. Elements so small
that their powers underflow count as 0.
"""
function norm_ahead(@nospecialize(source), p::Real)
    ahead = get(task_local_storage(), :PyBridge_norms, nothing)
    if ahead isa Rehearsal
        program = program_ahead(ahead.backlog, source)
        push!(ahead.questions, program === nothing ? nothing : (program, Float64(p)))
        return 1.0
    end
    answer = ahead === nothing ? nothing : popfirst!(ahead)
    return answer !== nothing && isfinite(answer) ? answer : nothing
end

"One that gives the values of `source`, as they will be after the last kernel of `backlog`."
function program_ahead(backlog::Backlog, @nospecialize(source))
    reading = Reading(size(source), source)
    prod(reading.size) == 0 && return nothing
    node = as_node(element_of(source, reading))
    if !isempty(backlog.queue) && last(backlog.queue) isa Kernel
        for (target, value) in last(backlog.queue).stores, load in reading.loads
            coincides(target, load.value) && (load.known = value)
        end
    end
    program = program_giving(converted(node, promote_type(node.type, Float32)))
    is_stored = !isempty(program.operands) &&
        all(a -> a.storage.tensor !== nothing, program.operands)
    return is_stored ? program : nothing
end

function answers_to((; backlog, questions)::Rehearsal)
    # Where updates share memory, a later one reads what an earlier one has written.
    spans = Spans()
    is_apart(entry) = entry isa Action ||
        claim!(spans, Operand[first(pair) for pair in [entry.stores; entry.loads]])
    all(is_apart, backlog.queue) || return Any[nothing for _ in questions]
    job(program, p) = text_of(program),
        program.scalars,
        loop_of(program),
        p,
        first(program.operands).storage.place.sharding
    norms = cross(; landing = true) do
        Any[ask(:norm_kernels, Any[job(x...) for x in questions if x !== nothing])...]
    end
    return Any[x === nothing ? nothing : popfirst!(norms) for x in questions]
end
