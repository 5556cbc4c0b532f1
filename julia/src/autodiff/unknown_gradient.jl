"""
The gradient of a float keyword, which torch was given as a Python float and so did not follow.

Zygote asks for the gradient of every keyword, constants too, so the pullback cannot throw. This goes
through a pullback's arithmetic instead, and throws where its value is wanted.
"""
struct UnknownGradient <: Real
    keyword::Union{Nothing, Symbol} # `nothing` for a number that is about to meet one

    UnknownGradient(keyword::Union{Nothing, Symbol}) = new(keyword)
end

function refuse_unknown((; keyword)::UnknownGradient)
    name = something(keyword, :keyword)
    throw(ExchangeError(
        "the keyword $name has no gradient, because torch gets a float keyword as a Python " *
            "float. To get one, pass it as an array: `$name = fill(a)`. If it is a constant, " *
            "compute it in `ignore_derivatives`.",
    ))
end

UnknownGradient(::Real) = UnknownGradient(nothing)
UnknownGradient(unknown::UnknownGradient) = unknown

Base.promote_rule(::Type{UnknownGradient}, ::Type{<:Real}) = UnknownGradient
Base.:-(unknown::UnknownGradient) = unknown

for f in (:+, :-, :*, :/)
    @eval Base.$f(a::UnknownGradient, b::UnknownGradient) = a.keyword === nothing ? b : a
end

for f in (:(==), :<, :<=)
    @eval Base.$f(a::UnknownGradient, b::UnknownGradient) = refuse_unknown(a + b)
end

for T in (:AbstractFloat, :Float16, :Float32, :Float64)
    @eval Base.$T(unknown::UnknownGradient) = refuse_unknown(unknown)
end

function Base.show(io::IO, unknown::UnknownGradient)
    return print(io, "<no gradient: pass the keyword ", unknown.keyword, " as `fill(a)`>")
end
