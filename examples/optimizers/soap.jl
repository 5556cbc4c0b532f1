# SOAP (Vyas et al., 2024): Adam, in the eigenvectors of Shampoo's two factors. The first step only
# finds those. It keeps two square matrices for each axis, so give an embedding another rule.

using LinearAlgebra

function soap!(
    x,
    dx,
    state;
    lr = 3.0e-3,
    betas = (0.95, 0.95),
    eps = 1.0e-8,
    weight_decay = 0.01,
    every = 10,
)
    β₁, β₂ = eltype(x).(betas)
    G = reshape(dx, :, size(x, max(ndims(x), 1)))
    t = state["steps"] = get(state, "steps", -1) + 1
    L, R = get!(() -> [zero(similar(G, n, n)) for n in size(G)], state, "factors")
    if t > 0
        U, V = state["bases"]
        mean, square = (get!(() -> zero(G), state, key) for key in ("mean", "square"))
        rotated = U' * G * V
        @. mean = β₁ * mean + (1 - β₁) * G
        @. square = β₂ * square + (1 - β₂) * rotated^2
        change = reshape(
            U * ((U' * mean * V) ./ (sqrt.(square) .+ eltype(x)(eps))) * V',
            size(x),
        )
        @. x = (1 - lr * weight_decay) * x - lr * sqrt(1 - β₂^t) / (1 - β₁^t) * change
    end
    mul!(L, G, G', 1 - β₂, β₂)
    mul!(R, G', G, 1 - β₂, β₂)
    if t == 0
        state["bases"] = [eigen(Symmetric(F)).vectors[:, end:-1:1] for F in (L, R)]
    elseif t % every == 0
        # one round of the power method
        foreach((F, Q) -> copyto!(Q, qr(F * Q).Q), (L, R), state["bases"])
    end
    return nothing
end
