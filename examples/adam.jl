# Adam (Kingma and Ba, 2015) on a flat vector, with PyTorch's defaults.

mutable struct Adam{T, V <: AbstractVector{T}}
    const rate::Float64
    const mean::V
    const square::V
    steps::Int
end

Adam(parameters; rate = 1.0e-3) = Adam(Float64(rate), zero(parameters), zero(parameters), 0)

function step!(adam::Adam{T}, parameters, gradient) where {T}
    β₁, β₂, ϵ = 0.9, 0.999, 1.0e-8
    t = adam.steps += 1
    (; mean, square) = adam
    mean .= T(β₁) .* mean .+ T(1 - β₁) .* gradient
    square .= T(β₂) .* square .+ T(1 - β₂) .* gradient.^2
    rate = T(adam.rate / (1 - β₁^t))
    parameters .-= rate .* mean ./ (sqrt.(square) ./ T(sqrt(1 - β₂^t)) .+ T(ϵ))
    return nothing
end

"A function that takes one step on an `Objective`."
function adam_for(obj, rate)
    adam = Adam(obj.parameters; rate)
    return () -> step!(adam, obj.parameters, obj.gradient)
end
