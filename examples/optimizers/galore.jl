# GaLore (Zhao et al., 2024): Adam on the gradient's top singular directions, so its state is small.

using LinearAlgebra

function galore!(
    x,
    dx,
    state;
    lr = 1.0e-2,
    betas = (0.9, 0.999),
    eps = 1.0e-6,
    rank = 128,
    every = 200,
    scale = 0.25,
)
    β₁, β₂ = betas
    t = state["steps"] = get(state, "steps", 0) + 1
    G = reshape(dx, :, size(x, max(ndims(x), 1)))
    is_wide = size(G, 1) <= size(G, 2) # The basis is of the shorter axis.
    (t - 1) % every == 0 && (state["basis"] = top_directions(is_wide ? G : G', rank))
    P = state["basis"]
    R = is_wide ? P' * G : G * P
    mean, square = (get!(() -> zero(R), state, key) for key in ("mean", "square"))
    @. mean = β₁ * mean + (1 - β₁) * R
    @. square = β₂ * square + (1 - β₂) * R^2
    @. R = mean / (sqrt(square) + eps)
    rate = lr * scale * sqrt(1 - β₂^t) / (1 - β₁^t)
    x .-= rate .* reshape(is_wide ? P * R : R * P', size(x))
    return nothing
end

"Each is given the sign that makes its sum positive, since libraries differ in which they choose."
function top_directions(G, rank)
    P = svd(G).U[:, 1:min(rank, end)]
    return flipsign.(P, sum(P; dims = 1))
end
