"A torch module inside Julia's AD, and a Julia function's `rrule` inside torch's."
module PyBridgeChainRulesCoreExt

using ChainRulesCore: ChainRulesCore, AbstractZero, NoTangent, Tangent, ZeroTangent, unthunk
using PyBridge: PyBridge, Object, Objective, TorchFunction, UnknownGradient

PyBridge.plain_tangent(::AbstractZero) = nothing
PyBridge.plain_tangent(thunk::ChainRulesCore.AbstractThunk) = PyBridge.plain_tangent(
    unthunk(thunk),
)
PyBridge.plain_tangent(tangent::Tangent) = ChainRulesCore.backing(tangent)

"The gradient of `x`, which has plain containers and `nothing` for zero, in ChainRules' types."
function as_tangent(@nospecialize(x), @nospecialize(gradient))
    gradient === nothing && return ZeroTangent()
    PyBridge.is_nest(x) || return gradient
    parts = PyBridge.map_nest(
        (key, item) -> as_tangent(item, PyBridge.part_for(gradient, key)),
        x,
    )
    return x isa Vector ? parts : Tangent{typeof(x), typeof(parts)}(parts)
end

# Rules project each number's gradient, also on the way to a constant such as `1 / sqrt(n)`.
(::ChainRulesCore.ProjectTo{<:Number})(unknown::UnknownGradient) = unknown

function ChainRulesCore.rrule(f::TorchFunction, args...; keywords...)
    pass = PyBridge.run_forward(f, args, values(keywords), true)
    function pullback(dy)
        gradients, _ = PyBridge.run_backward(f, pass, dy)
        return (NoTangent(), map(as_tangent, args, gradients)...)
    end
    return pass.result, pullback
end

function ChainRulesCore.rrule(::typeof(PyBridge.in_mode), untrained)
    return PyBridge.in_mode(untrained, true), Returns((NoTangent(), NoTangent()))
end

ChainRulesCore.@non_differentiable PyBridge.on_copies(::Any, ::Any)
ChainRulesCore.@non_differentiable PyBridge.are_weights(::Any, ::Any)
ChainRulesCore.@non_differentiable PyBridge.field_key(::Any, ::Any)

# No number of Julia's goes into these.
ChainRulesCore.@non_differentiable length(::Object)
ChainRulesCore.@non_differentiable getproperty(::Object, ::Symbol)
ChainRulesCore.@non_differentiable TorchFunction(::Object)

# Reached only by an AD that differentiates the rule above.
function ChainRulesCore.rrule(::typeof(PyBridge.run_forward), args...)
    throw(PyBridge.ExchangeError(
        "a TorchFunction has only a first derivative in Julia. Take the inner gradient in torch.",
    ))
end

# No other way into Python carries a gradient, and an AD must not take that for zero.
function refuse_gradient()
    throw(PyBridge.ExchangeError(
        "Julia's AD cannot follow a value through Python this way. Wrap the torch code in " *
            "`PyBridge.TorchFunction`, or, if it is a constant, in `ignore_derivatives`.",
    ))
end

function ChainRulesCore.rrule(
    ::Union{Object, Objective, typeof(PyBridge.borrow), typeof(PyBridge.lend)},
    args...;
    kwargs...,
)
    return refuse_gradient()
end

function ChainRulesCore.rrule(::Union{typeof(getindex), typeof(iterate)}, ::Object, args...)
    return refuse_gradient()
end

function pullback_by_rule(f, args::Tuple, keywords::NamedTuple)
    found = ChainRulesCore.rrule(f, args...; keywords...)
    found === nothing && return nothing
    y, back = found
    return y, dy -> PyBridge.plain_tangents(Base.tail(back(as_tangent(y, dy))))
end

__init__() = PyBridge.AUTODIFFS[:ChainRulesCore] = pullback_by_rule

end
