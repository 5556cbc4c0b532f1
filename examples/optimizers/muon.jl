# Muon (Jordan et al., 2024), with torch's defaults. It is meant for a network's hidden matrices.

using LinearAlgebra

"To iterate in bfloat16, as torch does, load BFloat16s.jl and give `precision = BFloat16`."
function muon!(
    x,
    dx,
    state;
    lr = 1.0e-3,
    weight_decay = 0.1,
    momentum = 0.95,
    precision = eltype(x),
)
    mean = get!(() -> zero(x), state, "mean")
    @. mean += (1 - momentum) * (dx - mean)
    ahead = similar(x)
    @. ahead = dx + momentum * (mean - dx)
    G = reshape(
        ahead,
        :,
        size(x, max(ndims(x), 1)),
    ) # a column for each of the layer's outputs
    direction = reshape(orthogonalised(G, precision), size(x))
    rate = lr * sqrt(max(1, size(G, 2) / size(G, 1)))
    @. x = (1 - lr * weight_decay) * x - rate * direction
    return nothing
end

"`G` with each singular value near 1, by five Newton-Schulz steps in the type `T`."
function orthogonalised(G, T)
    a, b, c = T.((3.4445f0, -4.775f0, 2.0315f0))
    X = T.(G ./ max(norm(G), 1.0f-7))
    is_wide = size(X, 1) <= size(X, 2)
    for _ in 1:5
        S = is_wide ? X * X' : X' * X # the smaller of the two
        P = mul!(copy(S), S, S, c, b)
        X = is_wide ? mul!(copy(X), P, X, true, a) : mul!(copy(X), X, P, true, a)
    end
    return X
end
