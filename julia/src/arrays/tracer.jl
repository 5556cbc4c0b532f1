# Tracing a function: it is run once for each way through it, and the results are joined and checked.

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
        f(Any[x isa Traced{Bool} ? branch(x) : x for x in args]...)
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
    return element(Node(:where, T, question, converted(a, T), converted(b, T)))
end

function spelt_out(@nospecialize(result))
    result isa Tuple && return map(spelt_out, result)
    result isa Union{Traced, Complex{<:Traced}} || return result
    program = Program()
    line!(program, node_of(result))
    return program.text, program.scalars
end

"The value of `node` when the nodes in `known` have theirs."
function value_of(node::Node, known::IdDict{Node, Any})
    haskey(known, node) && return known[node]
    node.op === :scalar && return node.value
    f = node.op === :cast ? node.type : getglobal(Base, get(JULIA_NAMES, node.op, node.op))
    return known[node] = f(Any[value_of(arg, known) for arg in node.args]...)
end

"`result`, unless `f` treats real numbers otherwise, as by a method for `AbstractFloat` beside one for any."
function spot_checked(@nospecialize(f), args::Vector{Any}, @nospecialize(result))
    result isa Number || return result
    for start in (0.73, -1.37)
        known = IdDict{Node, Any}()
        sample(x) = x
        sample(z::Complex{<:Traced}) = Complex(sample(z.re), sample(z.im))
        sample(x::Traced{T}) where {T} = get!(known, x.node) do
            value = start * (1 + length(known) / 3)
            T <: Integer ? T(value > 0) : T(value)
        end
        expected, found = try
            f(map(sample, args)...), value_of(node_of(result), known)
        catch err
            err isa InterruptException ?
                rethrow() :
                continue # the sample is outside its domain
        end
        isapprox(expected, found; rtol = 0.01, atol = 1.0e-30, nans = true) ||
            throw(ArgumentError(
                "what it does depends on its argument's type, which must be any `Real`",
            ))
    end
    return result
end

const PURE = Any[+, -, *, /, ^, sqrt, abs, abs2, max, min, sign, identity, Base.literal_pow]

is_float(@nospecialize(x)) = x isa
    Union{Traced{Float32}, Traced{Float64}, Float32, Float64, Int}

"`f(args...)` for all the elements at once."
function trace(@nospecialize(f), args::Vector{Any})
    try
        for pure in PURE
            pure === f || continue
            # Most of an update is plain arithmetic, with no branch to explore.
            return f !== sign && all(is_float, args) ? f(args...) : explore(f, args)
        end
        generator = copy(Random.default_rng())
        result = explore(f, args)
        repeats = isequal(spelt_out(result), spelt_out(explore(f, args)))
        repeats &&
            generator == copy(Random.default_rng()) &&
            return spot_checked(f, args, result)
        throw(ArgumentError(
            "it gives another result each time, and would be called once for all the elements " *
                "(for noise, use `randn!(similar(x))`)",
        ))
    catch err
        err isa Union{InterruptException, OutOfMemoryError} && rethrow()
        throw(untraceable("broadcast `$f`, because $(reason(err))"))
    end
end

function reason(@nospecialize(err))
    err isa ArgumentError && return err.msg
    err isa MethodError && return "`$(err.f)` cannot be traced with these arguments"
    return "one way through it throws $(first(eachsplit(sprint(showerror, err), '\n')))"
end

function untraceable(what::String)
    return ExchangeError(
        "a TorchArray cannot $what. Write it with broadcasts of plain arithmetic, reductions " *
            "and matrix products; compute on a host copy, `Array(a)`, or in torch, on " *
            "`lend(a)`; or leave out `on_device`.",
    )
end
