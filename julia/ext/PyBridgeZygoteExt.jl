"""
Zygote as the source of `pybridge.differentiable`'s pullbacks, and what a ChainRules rule cannot tell it
of a `TorchFunction`: the gradients of keywords, and of dicts, which it keeps in its context.
"""
module PyBridgeZygoteExt

using PyBridge: PyBridge, TorchFunction, UnknownGradient, is_nest, map_nest, part_for
using Zygote: Zygote, AContext, accum, grad_mut

"The `gradient` of `x`, with that of each dict in it added to the context's, and replaced by that."
function recorded(context, @nospecialize(x), @nospecialize(gradient))
    is_nest(x) && gradient !== nothing || return gradient
    parts = map_nest((key, item) -> recorded(context, item, part_for(gradient, key)), x)
    x isa AbstractDict || return parts
    total = grad_mut(context, x)
    for (key, part) in parts
        part === nothing || (total[key] = accum(get(total, key, nothing), part))
    end
    return total
end

"Empty the context's gradients of the dicts in `x`, or the pullback's next run would add to them."
function forget(context, @nospecialize(x))
    x isa AbstractDict && empty!(grad_mut(context, x))
    is_nest(x) && foreach(item -> forget(context, item), values(x))
    return nothing
end

function Zygote._pullback(context::AContext, f::TorchFunction, args...)
    y, back = Zygote._pullback(context, PyBridge.kwcall, (;), f, args...)
    return y, dy -> back(dy)[3:end]
end

function Zygote._pullback(
    context::AContext,
    ::typeof(PyBridge.kwcall),
    keywords::NamedTuple,
    f::TorchFunction,
    args...,
)
    pass = PyBridge.run_forward(f, args, keywords, true)
    function back(dy)
        of_args, of_keywords = PyBridge.run_backward(f, pass, dy)
        forget(context, pass.result)
        named = isempty(keywords) ? nothing : recorded(context, keywords, of_keywords)
        return (nothing, named, nothing, recorded(context, args, of_args)...)
    end
    return pass.result, back
end

# `Zygote.gradient` projects its results last of all, so this is where one has been asked for.
Zygote._project(::Number, unknown::UnknownGradient) = PyBridge.refuse_unknown(unknown)

function Zygote._project(::AbstractArray, unknown::AbstractArray{UnknownGradient})
    return isempty(unknown) ? nothing : PyBridge.refuse_unknown(reduce(+, unknown))
end

# Or Zygote would keep the gradient of `out[:logits]` apart from that of `out["logits"]`.
function Zygote._pullback(
    context::AContext,
    ::typeof(getindex),
    x::PyBridge.Fields,
    key::Symbol,
)
    return Zygote._pullback(context, getindex, x, String(key))
end

function Zygote._pullback(
    context::AContext,
    ::typeof(get),
    x::PyBridge.Fields,
    key::Symbol,
    default,
)
    return Zygote._pullback(context, get, x, String(key), default)
end

function pullback(f, args::Tuple, keywords::NamedTuple)
    context = Zygote.Context()
    y, back = isempty(keywords) ?
        Zygote.pullback(f, context, args...) :
        Zygote.pullback(
            (named, args...) -> f(args...; named...),
            context,
            keywords,
            args...,
        )
    return y,
        function (dy)
            context.cache = nothing
            seed = PyBridge.map_leaves(x -> x isa AbstractArray ? Array(x) : x, dy)
            found = PyBridge.plain_tangents(back(recorded(context, y, seed)))
            # Zygote gives one `nothing` for all when the result depends on no argument.
            isempty(keywords) && return something(found, map(Returns(nothing), args))
            named, gradients... = something(
                found,
                map(Returns(nothing), (keywords, args...)),
            )
            return (gradients..., keyword_gradients(keywords, named))
        end
end

# Zygote drops, with no word, the gradient of a keyword that reaches a function with a rule.
function keyword_gradients(keywords::NamedTuple, found)
    return (; (
        name => part_for(found, name)
        for name in keys(keywords)
        if part_for(found, name) !== nothing
    )...)
end

__init__() = PyBridge.AUTODIFFS[:Zygote] = pullback

end
