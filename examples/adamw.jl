# AdamW (Loshchilov and Hutter, 2019), with PyTorch's defaults and its order of operations.

"One step on one parameter. It is a rule for `JuliaOptimizer` as it stands."
function adamw!(x, dx, state; lr = 1.0e-3, weight_decay = 0.01)
    mean = get!(() -> zero(x), state, "mean")
    square = get!(() -> zero(x), state, "square")
    t = state["steps"] = get(state, "steps", 0) + 1
    return adamw_update!(x, dx, mean, square, adamw_factors(eltype(x), t, lr, weight_decay))
end

function adamw_factors(T, t, lr, weight_decay)
    β₁, β₂, ϵ = 0.9, 0.999, 1.0e-8
    shrink, rate, scale = 1 - lr * weight_decay, lr / (1 - β₁^t), sqrt(1 - β₂^t)
    return T.((1 - β₁, 1 - β₂, β₂, ϵ, shrink, rate, scale))
end

"On the host: one pass over memory, where broadcasts would take three."
function adamw_update!(
    weights,
    gradient,
    means,
    squares,
    (α₁, α₂, β₂, ϵ, shrink, rate, scale),
)
    # As vectors, since a kernel's first axis is too short for a fast loop.
    x, dx, mean, square = vec(weights), vec(gradient), vec(means), vec(squares)
    @inbounds @simd for i in eachindex(x, dx, mean, square)
        m = mean[i] = fma(α₁, dx[i] - mean[i], mean[i])
        v = square[i] = fma(α₂ * dx[i], dx[i], β₂ * square[i])
        # With `abs`, `sqrt` cannot throw, and the loop is vectorised.
        x[i] = shrink * x[i] - rate * m / (sqrt(abs(v)) / scale + ϵ)
    end
    return nothing
end

"With `on_device`: broadcasts, which `JuliaOptimizer` joins into one kernel."
function adamw_update!(
    x::PyBridge.TorchArray,
    dx,
    mean,
    square,
    (α₁, α₂, β₂, ϵ, shrink, rate, scale),
)
    @. mean += α₁ * (dx - mean)
    @. square = α₂ * dx * dx + β₂ * square
    @. x = shrink * x - rate * mean / (sqrt(square) / scale + ϵ)
    return nothing
end

"A function that takes one step on an `Objective`. Biases and norms, being vectors, do not decay."
function adamw_for(obj; lr, weight_decay = 0.01)
    states = Dict(name => Dict{String, Any}() for name in keys(obj.layout))
    return function ()
        for (name, x) in obj.named_parameters
            decay = ndims(x) > 1 ? weight_decay : 0.0
            adamw!(x, obj.named_gradients[name], states[name]; lr, weight_decay = decay)
        end
        return nothing
    end
end
