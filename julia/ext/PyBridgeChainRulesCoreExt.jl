"A torch module inside Julia's AD, and a Julia function's `rrule` inside torch's."
module PyBridgeChainRulesCoreExt

using ChainRulesCore: ChainRulesCore, AbstractZero, NoTangent, Tangent, ZeroTangent, unthunk
using PyBridge: PyBridge, Object, Objective, TorchFunction

"A seed or `nothing` for each array or number in the result `y`."
function seeds(y::Tuple, dy)
    tangent = unthunk(dy)
    parts = ntuple(
        i -> seeds(y[i], tangent isa AbstractZero ? tangent : tangent[i]),
        length(y),
    )
    return Tuple(Iterators.flatten(parts))
end

function seeds(y, dy)
    tangent = unthunk(dy)
    tangent isa Union{AbstractZero, Nothing} && return (nothing,)
    return (tangent isa Number ? float(tangent) : tangent,)
end

function ChainRulesCore.rrule(f::TorchFunction, given...)
    weights, args = PyBridge.split_weights(given)
    y, tape = PyBridge.run_forward(f, weights, args, true)
    function pullback(dy)
        found = PyBridge.run_backward(f, tape, seeds(y, dy), (weights..., args...))
        tangents = map(gradient -> something(gradient, ZeroTangent()), found)
        of_args = tangents[(length(weights) + 1):end]
        length(args) == length(given) && return (NoTangent(), of_args...)
        of_weights = NamedTuple{keys(weights)}(tangents[1:length(weights)])
        return (NoTangent(), Tangent{typeof(weights)}(; of_weights...), of_args...)
    end
    return y, pullback
end

ChainRulesCore.@non_differentiable PyBridge.with_state(::Any, ::Any, ::Any)

# Reached only by an AD that differentiates the rule above.
function ChainRulesCore.rrule(::typeof(PyBridge.run_forward), args...)
    throw(PyBridge.ExchangeError(
        "a TorchFunction has only a first derivative in Julia. Take the inner gradient in torch.",
    ))
end

# No other way into Python carries a gradient, and an AD must not take that for zero.
function ChainRulesCore.rrule(
    ::Union{Object, Objective, typeof(PyBridge.borrow), typeof(PyBridge.lend)},
    args...;
    kwargs...,
)
    throw(PyBridge.ExchangeError(
        "Julia's AD cannot follow a value through Python this way. Wrap the torch code in " *
            "`PyBridge.TorchFunction`, or, if it is a constant, in `ignore_derivatives`.",
    ))
end

plain(tangent) = (value = unthunk(tangent); value isa AbstractZero ? nothing : value)

function pullback_by_rule(f, args...)
    found = ChainRulesCore.rrule(f, args...)
    found === nothing && return nothing
    y, back = found
    seed(dy) = dy isa Tuple ? Tangent{typeof(y)}(dy...) : dy
    return y, dy -> map(plain, Base.tail(back(seed(dy))))
end

__init__() = PyBridge.AUTODIFFS[:ChainRulesCore] = pullback_by_rule

end
