# Adafactor (Shazeer and Stern, 2018), with torch's defaults. A matrix keeps only the means of its
# squared gradient along each axis.

using Statistics

function adafactor!(
    x,
    dx,
    state;
    lr = 1.0e-2,
    beta2_decay = -0.8,
    d = 1.0,
    weight_decay = 0.0,
)
    t = state["steps"] = get(state, "steps", 0) + 1
    ϵ, share = eps(eltype(x)), t^beta2_decay
    function averaged(key, new)
        old = get!(() -> zero(new), state, key)
        return @. old += share * (new - old)
    end
    if ndims(x) > 1
        rows = averaged("rows", mean(abs2, dx; dims = 1))
        columns = averaged("columns", mean(abs2, dx; dims = 2))
        shares = rows ./ max.(mean(rows; dims = 2), ϵ)
        change = @. dx / sqrt(max(columns * shares, ϵ^2))
    else
        squares = averaged("squares", map(abs2, dx))
        change = @. dx / sqrt(max(squares, ϵ^2))
    end
    rms(a) = sqrt(mean(abs2, a))
    rate = max(1.0e-3, rms(x)) * min(lr, 1 / sqrt(t)) / max(1, rms(change) / d)
    @. x = (1 - lr * weight_decay) * x - rate * change
    return nothing
end
