"""
    PyBridge.TorchFunction(f; retain_graph = false)

A torch module or function as a Julia function, with a ChainRulesCore rule.

    tf(args...)            # with the module's own weights
    tf(weights, args...)   # with a NamedTuple such as `PyBridge.weights(tf)`, differentiable too

Arguments are arrays and plain values. The result is an array of Julia's own, a number for a rank-0
tensor, or a tuple of those.

torch's graph is freed when the pullback has run, or when the scope of the call ends. To run a
pullback more than once, as a Jacobian does, set `retain_graph`.
"""
struct TorchFunction
    runner::Object
    retain_graph::Bool
    buffers::NamedTuple # in place of the module's own; a call updates them
    training::Union{Nothing, Bool}
end

function TorchFunction(f; retain_graph::Bool = false)
    return TorchFunction(keep(ask(:Runner, f)), retain_graph, (;), nothing)
end

(f::TorchFunction)(args...) = first(run_forward(f, split_weights(args)..., false))

Base.show(io::IO, ::TorchFunction) = print(io, "PyBridge.TorchFunction(...)")

split_weights(args::Tuple) = (;), args
split_weights(args::Tuple{NamedTuple, Vararg}) = first(args), Base.tail(args)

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
    PyBridge.load_weights!(f, weights::NamedTuple) -> f

Copy `weights`, which may include buffers, into the torch module of a `TorchFunction` or a
`TorchLayer`. If a name or a size is wrong, nothing is copied.
"""
function load_weights!(f::TorchFunction, weights::NamedTuple)
    ask(:load_weights, f.runner, by_name(map(Array, weights)))
    return f
end

by_name(arrays::NamedTuple) = Dict{String, Any}(
    String(name) => A
    for (name, A) in pairs(arrays)
)

"`f` on copies of `buffers`, for a caller who keeps them as explicit state."
function with_state(f::TorchFunction, buffers::NamedTuple, training::Bool)
    return TorchFunction(f.runner, f.retain_graph, map(copy, buffers), training)
end

"""
    PyBridge.TorchLayer(torch_module; retain_graph = false)

A Lux layer that runs a torch module, after `using Lux` or `using LuxCore`. Its parameters start as
copies of the module's trainable ones, and its state has the module's `buffers` and `training`. The
module itself does not change: see [`load_weights!`](@ref) and [`TorchFunction`](@ref).
"""
function TorchLayer(args...; kwargs...)
    throw(SetupError(
        "`TorchLayer(torch_module)` makes a Lux layer. Run `using Lux` first.",
    ))
end

# Anything else might hold numbers that an AD is tracking, and their gradient would be lost.
function as_input(@nospecialize(x))
    x isa Union{Nothing, Integer, String} && return x
    x isa Union{Number, AbstractArray} &&
        is_tensor_eltype(eltype(x)) &&
        return x isa Number ? fill(x) : x
    object = as_object(x)
    object === nothing || return object
    throw(ExchangeError(
        "a $(typeof(x)) cannot be passed to a TorchFunction. Pass each numeric array as an " *
            "argument of its own, and differentiate with a ChainRules-based AD such as Zygote.",
    ))
end

copied(result::Tuple) = map(copied, result)
copied(result::AbstractArray) = ndims(result) == 0 ? Array(result)[] : copy(result)

"The result, and if `recording`, the `Object` that holds torch's graph in the caller's scope."
function run_forward(f::TorchFunction, weights::NamedTuple, args::Tuple, recording::Bool)
    outer = current_scope()
    return with_temporaries() do
        inputs = map(as_input, (weights..., args...))
        request = (map(String, keys(weights)), inputs, by_name(f.buffers), f.training)
        result, tape = ask(
            :run_forward,
            f.runner,
            request...,
            recording;
            receive = as_argument,
        )
        y = copied(result)
        tape === nothing || guarded(() -> move!(lease_of(tape), outer))
        y, tape
    end
end

"The gradient of each of `inputs`, or `nothing`, given a seed or `nothing` for each result."
function run_backward(f::TorchFunction, tape::Object, seeds::Tuple, inputs::Tuple)
    lease_of(tape).live ||
        throw(ReleasedError(
            "torch's graph was freed, when this pullback first ran or when its scope ended. Run " *
                "it inside that scope; to run it more than once, pass `retain_graph = true`.",
        ))
    try
        return with_temporaries() do
            request = (tape, map(as_input, seeds), f.retain_graph)
            gradients = ask(:run_backward, request...; receive = as_argument)
            map(gradients, inputs) do gradient, input
                gradient === nothing || !(input isa Union{Number, AbstractArray}) ?
                    nothing :
                    input isa Number ? copied(gradient) : copy(gradient)
            end
        end
    finally
        f.retain_graph || release!(tape)
    end
end
