"Means and spreads of a `TorchArray`, from its own sums."
module PyBridgeStatisticsExt

using PyBridge: AnyTorchArray, TorchArray
using Statistics: Statistics

count_along(a, dims) = dims === (:) ? length(a) : prod(axis -> size(a, axis), unique(dims))

Statistics.mean(a::AnyTorchArray; dims = :) = Statistics.mean(identity, a; dims)

function Statistics.mean(f, a::AnyTorchArray; dims = :)
    term = eltype(a) <: Integer ? x -> f(x) / 1 : f
    return sum(term, a; dims) / count_along(a, dims)
end

function Statistics.var(a::AnyTorchArray; corrected::Bool = true, mean = nothing, dims = :)
    centre = @something mean Statistics.mean(a; dims)
    deviations = Broadcast.instantiate(Broadcast.broadcasted(-, a, centre))
    return sum(abs2, deviations; dims) / (count_along(a, dims) - corrected)
end

Statistics.std(a::AnyTorchArray; options...) = sqrt.(Statistics.var(a; options...))

# These sort, and so take a copy on the host.

Statistics.median(a::TorchArray; options...) = Statistics.median(Array(a); options...)

function Statistics.quantile(a::TorchArray, p; options...)
    return Statistics.quantile(Array(a), p; options...)
end

end
