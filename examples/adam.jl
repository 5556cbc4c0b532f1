# Adam (Kingma and Ba, 2015) on a flat vector, with PyTorch's defaults.

mutable struct Adam{T}
    const rate::Float64
    const mean::Vector{T}
    const square::Vector{T}
    steps::Int
end

function Adam(parameters::AbstractVector{T}; rate = 1.0e-3) where {T}
    return Adam{T}(rate, zeros(T, length(parameters)), zeros(T, length(parameters)), 0)
end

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
