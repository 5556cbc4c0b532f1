# `ClipNorm` on `TorchArray`s, with one wait for the norms of all the gradients.

Optimisers._norm(dx::TorchArray, p::Real) = norm_of(dx, AbstractArray, p)
Optimisers._norm(dx::Broadcasted{<:PyBridge.TorchStyle}, p::Real) = norm_of(
    dx,
    Broadcasted,
    p,
)

function norm_of(dx, General::Type, p::Real)
    return @something PyBridge.norm_ahead(dx, p) invoke(
        Optimisers._norm,
        Tuple{General, Real},
        dx,
        p,
    )
end

# A norm that is too small to take ahead must be too small to clip.
clips_ahead(_) = false
clips_ahead(rule::Optimisers.ClipNorm) = rule.p == Inf ||
    rule.p >= 1 && abs(rule.omega)^rule.p > 1.0e-20

"Whether `rule` has nothing but Optimisers.jl's own rules, and at most one `ClipNorm`."
function can_rehearse(rule::AbstractRule)
    is_wrapper(member) = member isa
        Union{OptimiserChain, Optimisers.MixedPrecision, InFloat32}
    others = filter!(
        x -> !is_wrapper(x) && !PyBridge.acts_by_element(x),
        map(first, members(rule)),
    )
    return isempty(others) || length(others) == 1 && clips_ahead(only(others))
end

clips(rule::AbstractRule) = any(
    member -> first(member) isa Optimisers.ClipNorm,
    members(rule),
)

PyBridge.asks_norms_ahead(update::RuleUpdate) = clips(update.rule) &&
    can_rehearse(update.rule)

"Return `update!()`, which applies the rules of the leaves in `tree` to `TorchArray`s."
function fused(update!, tree::PyBridge.Named)
    leaves = values(tree)
    is_ahead = any(leaf -> leaf isa Optimisers.Leaf && clips(leaf.rule), leaves) &&
        all(leaf -> leaf isa Optimisers.Leaf && can_rehearse(leaf.rule), leaves)
    step() = PyBridge.postponing(update!)
    return is_ahead ? PyBridge.with_norms_ahead(step, update!) : step()
end
