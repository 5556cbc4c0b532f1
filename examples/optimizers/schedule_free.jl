# Schedule-free AdamW (Defazio et al., 2024). The model trains at a point between the iterate `z` and
# an average of all the iterates, and is evaluated at that average. Pass switch=schedule_free_switch!.

function schedule_free!(
    y,
    dy,
    state;
    lr = 2.5e-3,
    betas = (0.9, 0.999),
    eps = 1.0e-8,
    weight_decay = 0.0,
    warmup_steps = 0,
)
    β₁, β₂ = betas
    z, square = get!(() -> copy(y), state, "z"), get!(() -> zero(y), state, "square")
    t = state["steps"] = get(state, "steps", 0) + 1
    rate = lr * min(1, t / warmup_steps)
    top = state["top rate"] = max(rate, get(state, "top rate", 0.0))
    total = state["total"] = get(state, "total", 0.0) + top^2
    share = total > 0 ? top^2 / total : 0.0 # of the newest iterate in the average
    @. square = β₂ * square + (1 - β₂) * dy^2
    change = similar(y)
    @. change = rate * (dy / (sqrt(square / (1 - β₂^t)) + eps) + weight_decay * y)
    @. y += share * (z - y) - (1 - β₁ * (1 - share)) * change
    z .-= change
    return nothing
end

function schedule_free_switch!(y, state; training, betas = (0.9, 0.999))
    haskey(state, "z") || return nothing
    y .+= (training ? 1 - betas[1] : 1 - 1 / betas[1]) .* (state["z"] .- y)
    return nothing
end
