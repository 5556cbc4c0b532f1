"""
    PyBridge.TorchFunction(f; retain_graph = false)

A torch module or function as a Julia function, with a ChainRulesCore rule.

    tf(args...; keywords...)            # with the module's own weights
    tf(weights, args...; keywords...)   # with others, differentiable too

`weights` is a NamedTuple such as `PyBridge.weights(tf)`, or a `ComponentVector` of one.

Arguments are arrays and plain values, alone or in tuples, vectors and dicts. Each tensor in the result
comes as an array of Julia's own, or as a number if its rank is 0. Tuples and lists come as tuples, dicts
as dicts, and a dataclass, such as a transformer's output, as a dict that also has properties.

Keywords have gradients under Zygote. But a float keyword stays a Python float, as torch needs for an option
such as `eps`, so asking for its gradient is an error: to get one, pass `fill(a)`.

torch's graph is freed when the pullback has run, or when the scope of the call ends. To run a
pullback more than once, as a Jacobian does, set `retain_graph`.
"""
struct TorchFunction
    runner::Object
    names::Union{Nothing, Set{Symbol}} # of a module's parameters; a function has `nothing`
    retain_graph::Bool
    buffers::NamedTuple # in place of the module's own; a call updates them
    training::Union{Nothing, Bool}
end

function TorchFunction(f; retain_graph::Bool = false)
    runner = keep(ask(:Runner, f))
    names = ask(:weight_names, runner)
    return TorchFunction(
        runner,
        names === nothing ? nothing : Set{Symbol}(Symbol(name) for name in names),
        retain_graph,
        (;),
        nothing,
    )
end

(f::TorchFunction)(args...; keywords...) = run_forward(
    f,
    args,
    values(keywords),
    false,
).result

Base.show(io::IO, ::TorchFunction) = print(io, "PyBridge.TorchFunction(...)")

# Weights may come in any container that has these three methods.

"Whether `x`, as the first argument of `f`, is its weights."
are_weights(::TorchFunction, _) = false
are_weights(f::TorchFunction, x::NamedTuple) = f.names !== nothing || isempty(x)

by_name(@nospecialize(arrays::NamedTuple)) = Pair{Symbol, Any}[
    name => getfield(arrays, name)
    for name in keys(arrays)
]

function by_name(@nospecialize(other))
    throw(ArgumentError(
        "weights must be a NamedTuple or a ComponentVector, as from `PyBridge.weights`, " *
            "not a $(typeof(other)).",
    ))
end

"The gradient of `weights`, given one or `nothing` for each of `by_name(weights)`."
weights_gradient(weights::NamedTuple, parts::Vector) = NamedTuple{keys(weights)}(Tuple(
    parts,
))

"""
    PyBridge.weights(f::TorchFunction) -> NamedTuple

Copies of the module's trainable parameters, under torch's names.
"""
weights(f::TorchFunction) = named_copies(f, :module_weights)

function named_copies(f::TorchFunction, method::Symbol)
    return with_temporaries() do
        named = ask(method, f.runner)
        (; (Symbol(name) => Array(borrow(tensor)) for (name, tensor) in named)...)
    end
end

"""
    PyBridge.load_weights!(f, weights) -> f
    PyBridge.load_weights!(flux_layer) -> flux_layer

Copy `weights`, which may include buffers, into the torch module of a `TorchFunction` or a
`TorchLayer`. A layer of a Flux model has its own. If a name or a size is wrong, nothing is copied.
"""
function load_weights!(f::TorchFunction, weights)
    copies = Dict{String, Any}(String(name) => collect(A) for (name, A) in by_name(weights))
    ask(:load_weights, f.runner, copies)
    return f
end

"`f` with `buffers`, which its calls update, in place of the module's."
function with_state(f::TorchFunction, buffers::NamedTuple, training::Bool)
    return TorchFunction(f.runner, f.names, f.retain_graph, buffers, training)
end

# Anything else might hold numbers that an AD is tracking, and their gradient would be lost.
function as_input(@nospecialize(x))
    x isa Union{Nothing, Integer, AbstractString, Symbol} && return x
    x isa Union{Number, AbstractArray} &&
        is_tensor_eltype(eltype(x)) &&
        return x isa Number ? fill(x) : x
    object = as_object(x)
    object === nothing || return object
    throw(ExchangeError(
        "a $(typeof(x)) cannot be passed to a TorchFunction. Pass numeric arrays, alone or in " *
            "tuples, vectors and dicts, and differentiate with a ChainRules-based AD such as Zygote.",
    ))
end

# torch refuses a tensor with a gradient for an option such as `eps` or `p`.
as_keyword(@nospecialize(x)) = x isa IEEEFloat ? x : as_input(x)

"One call. Inputs and outputs cross flat, each with an outline that has their positions, from 0."
struct Pass
    result::Any
    tape::Union{Nothing, Object} # holds torch's graph
    weights::Any                 # the first inputs, or `nothing`
    inputs::Vector{Any}
    of_inputs::Tuple # of the arguments and the keywords
    of_result::Any
    outputs::Int
end

"Call `f`. The graph, if `recording`, and any Python object in the result go to the caller's scope."
function run_forward(f::TorchFunction, given::Tuple, keywords::NamedTuple, recording::Bool)
    has_weights = !isempty(given) && are_weights(f, first(given))
    weights, args = has_weights ? (first(given), Base.tail(given)) : (nothing, given)
    named = by_name(something(weights, (;)))
    inputs = Any[last(pair) for pair in named]
    outer = current_scope()
    return with_temporaries() do
        values = Any[as_input(x) for x in inputs]
        enlist(convert) = x -> (push!(inputs, x); length(push!(values, convert(x))) - 1)
        of_inputs = (
            map_leaves(enlist(as_input), args),
            Dict{String, Any}(
                String(name) => map_leaves(enlist(as_keyword), x)
                for (name, x) in pairs(keywords)
            )
        )
        buffers = Dict{String, Any}(String(name) => A for (name, A) in by_name(f.buffers))
        request = (Any[String(name) for (name, _) in named], values, of_inputs..., buffers)
        outputs, of_result, tape = ask(
            :run_forward,
            f.runner,
            request...,
            f.training,
            recording;
            receive = as_argument,
        )
        result = assembled(of_result, outputs)
        for x in [outputs; tape]
            x isa Object && guarded(() -> move!(lease_of(x), outer))
        end
        Pass(result, tape, weights, inputs, of_inputs, of_result, length(outputs))
    end
end

copied(@nospecialize(x)) = x
copied(x::AbstractArray) = ndims(x) == 0 ? Array(x)[] : copy(x)

assembled(i::Int, outputs) = copied(outputs[i + 1])
assembled(outline::Tuple, outputs) = map(part -> assembled(part, outputs), outline)

function assembled(outline::Dict, outputs)
    K = mapreduce(
        typeof,
        typejoin,
        keys(outline);
        init = isempty(outline) ? String : Union{},
    )
    return Dict{K, Any}(key => assembled(part, outputs) for (key, part) in outline)
end

# A dataclass is outlined as a list: the names of the fields that are set, and a dict of all.
assembled(outline::Vector, outputs) = Fields(outline[1], assembled(outline[2], outputs))

function sow!(seeds::Vector, @nospecialize(outline), @nospecialize(tangent))
    seed = plain_tangent(tangent)
    seed === nothing && return nothing
    if outline isa Int
        seeds[outline + 1] = as_input(seed isa Number ? float(seed) : seed)
    elseif outline isa Vector
        sow!(seeds, outline[2], seed)
    else
        foreach(
            ((key, part),) -> sow!(seeds, part, part_for(seed, key)),
            collect(pairs(outline)),
        )
    end
    return nothing
end

"""
Given the result's seed, a tuple with each argument's gradient, and a NamedTuple with each keyword's.
They are nested as those are, with `nothing` where there is none.
"""
function run_backward(f::TorchFunction, pass::Pass, @nospecialize(seed))
    (; tape, weights, inputs) = pass
    lease_of(tape).live ||
        throw(ReleasedError(
            "torch's graph was freed, when this pullback first ran or when its scope ended. Run " *
                "it inside that scope; to run it more than once, pass `retain_graph = true`.",
        ))
    found = try
        with_temporaries() do
            seeds = Vector{Any}(nothing, pass.outputs)
            sow!(seeds, pass.of_result, seed)
            gradients = ask(
                :run_backward,
                tape,
                seeds,
                f.retain_graph;
                receive = as_argument,
            )
            Any[gradient_like(x, gradient) for (x, gradient) in zip(inputs, gradients)]
        end
    finally
        f.retain_graph || release!(tape)
    end
    for (name, positions) in last(pass.of_inputs)
        map_leaves(positions) do i
            inputs[i + 1] isa IEEEFloat && (found[i + 1] = UnknownGradient(Symbol(name)))
        end
    end
    of_args, of_keywords = map_leaves(i -> found[i + 1], pass.of_inputs)
    weights === nothing && return of_args, as_keywords(of_keywords)
    of_weights = weights_gradient(weights, found[1:length(by_name(weights))])
    return (of_weights, of_args...), as_keywords(of_keywords)
end

gradient_like(@nospecialize(_), @nospecialize(_)) = nothing
gradient_like(::AbstractArray, gradient::AbstractArray) = copy(gradient)
gradient_like(::Number, gradient::Union{Number, AbstractArray}) = copied(gradient)
