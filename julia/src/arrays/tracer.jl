# Tracing a function: it is run once for each way through it, and the results are joined.

const MAX_PATHS = 256
const MAX_BRANCHES = 64

"One run of a function: the answers that it is given, and the questions that it has asked."
struct Path
    answers::Vector{Bool}
    questions::Vector{Node}
end

function branch(question::Traced{Bool})
    path = task_local_storage(:PyBridge_path)::Path
    asked = length(push!(path.questions, question.node))
    asked <= MAX_BRANCHES ||
        throw(ArgumentError("how long it loops depends on the elements"))
    asked > length(path.answers) && push!(path.answers, true)
    return path.answers[asked]
end

function explore(@nospecialize(f), args::Vector{Any}, answers = Bool[], paths = Ref(0))
    (paths[] += 1) <= MAX_PATHS ||
        throw(ArgumentError("there are more than $MAX_PATHS ways through it"))
    given, path = length(answers), Path(answers, Node[])
    result = task_local_storage(:PyBridge_path, path) do
        follow(f, Any[x isa Traced{Bool} ? branch(x) : x for x in args])
    end
    for i in length(answers):-1:(given + 1)
        other = explore(f, args, [answers[1:(i - 1)]; false], paths)
        result = joined(path.questions[i], result, other)
    end
    return result
end

function joined(question::Node, @nospecialize(yes), @nospecialize(no))
    yes === true && no === false && return element(question)
    yes isa Tuple && return map((a, b) -> joined(question, a, b), yes, no)
    a, b = node_of(yes), node_of(no)
    T = promote_type(a.type, b.type)
    return element(Node(:where, T, question, promoted(a, T), promoted(b, T)))
end

const PURE = Any[+, -, *, /, ^, sqrt, abs, abs2, max, min, identity]

is_float(@nospecialize(x)) = x isa
    Union{Traced{Float32}, Traced{Float64}, Float32, Float64, Int}

"`f(args...)` for all the elements at once."
function trace(@nospecialize(f), args::Vector{Any})
    try
        # Most of an update is plain arithmetic, with no branch to explore.
        any(pure -> pure === f, PURE) && all(is_float, args) || return explore(f, args)
        return length(args) == 2 ? f(args[1], args[2]) : f(args...)
    catch err
        err isa Union{InterruptException, OutOfMemoryError} && rethrow()
        throw(untraceable("broadcast `$f`, because $(reason(err))"))
    end
end

function reason(@nospecialize(err))
    err isa ArgumentError && return err.msg
    err isa MethodError && return "`$(err.f)` cannot be traced with these arguments"
    err isa TypeError && return "it needs an element to be a plain `$(err.expected)`"
    return "one way through it throws $(first(eachsplit(sprint(showerror, err), '\n')))"
end

function untraceable(what::String)
    return ExchangeError(
        "a TorchArray cannot $what. Write it with broadcasts of plain arithmetic, reductions " *
            "and matrix products; compute on a host copy, `Array(a)`, or in torch, on " *
            "`lend(a)`; or leave out `on_device`.",
    )
end
