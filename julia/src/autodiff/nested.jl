# Values in tuples, dicts and vectors, to any depth. Both directions of AD take and give them.

"""
A Python dataclass, such as a transformer's output, as a dict in Python's order. `out.logits`,
`out["logits"]` and `out[:logits]` are the same. A field that is `None` is `nothing`, and is no key.
"""
struct Fields <: AbstractDict{String, Any}
    names::Vector{String}
    values::Dict{String, Any}
end

Base.length(fields::Fields) = length(getfield(fields, :names))
Base.get(fields::Fields, name, default) = get(
    getfield(fields, :values),
    string(name),
    default,
)
Base.getindex(fields::Fields, name::Symbol) = fields[String(name)]
Base.haskey(fields::Fields, name) = string(name) in getfield(fields, :names)
Base.getproperty(fields::Fields, name::Symbol) = fields[String(name)]
Base.propertynames(fields::Fields) = Symbol.(keys(getfield(fields, :values)))

function Base.iterate(fields::Fields, i::Int = 1)
    names = getfield(fields, :names)
    return i > length(names) ?
        nothing :
        (Pair{String, Any}(names[i], fields[names[i]]), i + 1)
end

function is_nest(@nospecialize(x))
    x isa Vector && return !(eltype(x) <: Number)
    return x isa Union{Tuple, NamedTuple, AbstractDict}
end

"A container like `nest`, with `f(key, item)` for each item."
map_nest(f, nest::Tuple) = Tuple(Any[f(i, nest[i]) for i in eachindex(nest)])
map_nest(f, nest::Vector) = Any[f(i, nest[i]) for i in eachindex(nest)]
map_nest(f, nest::AbstractDict) = Dict{Any, Any}(key => f(key, x) for (key, x) in nest)

function map_nest(f, @nospecialize(nest::NamedTuple))
    return NamedTuple{keys(nest)}(Tuple(
        Any[f(key, getfield(nest, key)) for key in keys(nest)]
    ))
end

function map_leaves(f, @nospecialize(x), depth::Int = 0)
    is_nest(x) || return f(x)
    return map_nest((_, item) -> map_leaves(f, item, deeper(depth)), x)
end

"A gradient or a seed as an array, a number or a container, or `nothing` for zero. An AD adds methods."
plain_tangent(@nospecialize(tangent)) = tangent

function plain_tangents(@nospecialize(tangent))
    x = plain_tangent(tangent)
    return is_nest(x) ? map_nest((_, part) -> plain_tangents(part), x) : x
end

"What the gradient or the seed of a container has for `key`. It may leave out what is zero."
part_for(::Nothing, _) = nothing
part_for(tangent::Union{Tuple, AbstractVector}, i::Int) = tangent[i]
part_for(tangent::AbstractDict, key) = get(tangent, key, nothing)
part_for(tangent::NamedTuple, key) = get(tangent, Symbol(key), nothing)
