# Where an option has torch's name, and Optimisers.jl's formula gives it another meaning.

const UNSCALED = (
    "weight_decay",
    "set",
    "this rule takes `weight_decay * x` from the weights at each step, whatever `lr` is. torch's " *
        "AdamW takes `lr * weight_decay * x`, as does Optimisers.jl's with `couple = true`.",
)

const BY_PRODUCT = (
    "betas",
    "changed",
    "Optimisers.jl corrects the bias by the product of all the `betas` so far, and torch by a " *
        "power of the newest. To keep them fixed, give the scheduler `cycle_momentum=False`.",
)

const BY_MAGNITUDE = (
    "",
    "complex",
    "Optimisers.jl scales both parts by the gradient's magnitude, and torch scales each part by " *
        "its own. For torch's result, keep the weight real and use `torch.view_as_complex` of it.",
)

const ADAPTIVE = Symbol.(split(
    "RMSProp Adam RAdam AdaMax OAdam AdaGrad AdaDelta AMSGrad NAdam AdamW AdaBelief",
))

is_adaptive(::R) where {R} = parentmodule(R) === Optimisers && nameof(R) in ADAPTIVE

remarks(::AbstractRule) = ()
remarks(::Union{Optimisers.Adam, Optimisers.OAdam, Optimisers.AdaBelief}) = (BY_PRODUCT,)
remarks(rule::Optimisers.AdamW) = rule.couple ? (BY_PRODUCT,) : (BY_PRODUCT, UNSCALED)

function remarks(::Union{Optimisers.Momentum, Optimisers.Nesterov})
    remark = "Optimisers.jl's `momentum` is over past steps, each with the `lr` of its time, so a " *
        "new `lr` takes effect gradually. In torch's SGD it scales the whole step at once. For " *
        "that, write the rule as a function."
    return (("lr", "changed", remark),)
end

function remarks(::Optimisers.SignDecay)
    remark = "SignDecay adds `weight_decay * sign(x)`, an L1 penalty. WeightDecay has torch's."
    return (("weight_decay", "set", remark),)
end

function remarks(::Optimisers.AdaGrad)
    remark = "AdaGrad also starts its sum of squares at `eps`, and torch's starts at 0."
    return (("eps", "set", remark),)
end

function remarks(::Optimisers.AdaMax)
    remark = "AdaMax adds `eps` to the running maximum, and torch's adds it to each gradient."
    return BY_PRODUCT, ("eps", "set", remark)
end

function remarks(::Optimisers.RAdam)
    remark = "RAdam adds `eps` after it corrects the bias, and torch's adds it before."
    return BY_PRODUCT, ("eps", "set", remark)
end

function remarks(::Optimisers.NAdam)
    remark = "NAdam uses `betas[0]` as it is, and torch's warms it up by `momentum_decay`."
    return (("betas", "set", remark),)
end

function remarks(::Optimisers.AMSGrad)
    bias = "AMSGrad does not correct the bias that `betas` give its averages, and torch's does."
    start = "AMSGrad also starts its averages at `eps`, and torch's start at 0."
    return ("betas", "set", bias), ("eps", "set", start)
end

function remarks(::Optimisers.Lion)
    remark = "in Lion, `betas[1]` weighs the new gradient. In torch, betas weigh the old average."
    return (("betas", "set", remark),)
end

function PyBridge.option_remarks(rule::AbstractRule)
    rules, known = map(first, members(rule)), settings(rule)
    found = NTuple{3, String}[remark for member in rules for remark in remarks(member)]
    rate = something(findlast(member -> hasfield(typeof(member), :eta), rules), 0)
    any(member -> member isa Optimisers.WeightDecay, rules[(rate + 1):end]) &&
        push!(found, UNSCALED)
    filter!(remark -> haskey(known, first(remark)), found)
    any(is_adaptive, rules) && push!(found, BY_MAGNITUDE)
    for member in rules, (field, _) in plain_fields(member)
        name = option_name(member, field)
        reason = haskey(known, name) ?
            "it goes by torch's name, `$name`." :
            "the rules in the chain disagree on it. Set it in Julia."
        haskey(known, String(field)) || push!(found, (String(field), "unused", reason))
    end
    return unique!(found)
end
