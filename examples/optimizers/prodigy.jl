# Prodigy (Mishchenko and Defazio, 2024): Adam that finds its own rate `d`, from two sums over all the
# parameters. Pass together=True.

using LinearAlgebra

function prodigy!(
    xs,
    dxs,
    states,
    shared;
    lr = 1.0,
    betas = (0.9, 0.999),
    eps = 1.0e-8,
    weight_decay = 0.0,
    d0 = 1.0e-6,
)
    (β₁, β₂), β₃ = betas, sqrt(betas[2])
    d = get!(shared, "d", d0)
    rate, weight = lr * d, lr * d^2 / d0
    totals = get(shared, "sums", (0.0, 0.0))
    for (x, dx, state) in zip(xs, dxs, states)
        start = get!(() -> copy(x), state, "start")
        mean, square, path = (
            get!(() -> zero(x), state, key)
            for key in ("mean", "square", "path")
        )
        progress = dot(dx, start .- x)
        @. mean = β₁ * mean + (1 - β₁) * d * dx
        @. square = β₂ * square + (1 - β₂) * d^2 * dx^2
        @. path = β₃ * path + weight * dx
        # Each parameter replaces its own part of the sums, so they cover the other groups too.
        old = get(state, "sums", (0.0, 0.0))
        new = state["sums"] = (β₃ * old[1] + weight * progress, Float64(sum(abs, path)))
        totals = totals .- old .+ new
    end
    shared["sums"] = totals
    totals[2] > 0 && (d = shared["d"] = max(d, totals[1] / totals[2]))
    for (x, state) in zip(xs, states)
        mean, square = state["mean"], state["square"]
        @. x = (1 - rate * weight_decay) * x - rate * mean / (sqrt(square) + d * eps)
    end
    return nothing
end
