# AdamW (Loshchilov and Hutter, 2019), with PyTorch's defaults and its order of operations.

"One step on one parameter. It is a rule for `JuliaOptimizer` as it stands."
function adamw!(x, dx, state; lr = 1.0e-3, weight_decay = 0.01)
    mean = get!(() -> zero(x), state, "mean")
    square = get!(() -> zero(x), state, "square")
    t = state["steps"] = get(state, "steps", 0) + 1
    # As vectors, since a kernel's first axis is too short for a fast loop.
    return adamw_update!(vec(x), vec(dx), vec(mean), vec(square), t, lr, weight_decay)
end

function adamw_update!(
    x::AbstractVector{T},
    dx,
    mean,
    square,
    t,
    lr,
    weight_decay,
) where {T}
    β₁, β₂, ϵ = 0.9, 0.999, 1.0e-8
    shrink, rate, scale = T(1 - lr * weight_decay), T(lr / (1 - β₁^t)), T(sqrt(1 - β₂^t))
    # One pass over memory, where broadcasts would take three.
    @inbounds @simd for i in eachindex(x, dx, mean, square)
        m = mean[i] = fma(T(1 - β₁), dx[i] - mean[i], mean[i])
        v = square[i] = fma(T(1 - β₂) * dx[i], dx[i], T(β₂) * square[i])
        # With `abs`, `sqrt` cannot throw, and the loop is vectorised.
        x[i] = shrink * x[i] - rate * m / (sqrt(abs(v)) / scale + T(ϵ))
    end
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
