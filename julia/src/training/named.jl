# An Objective's vectors, cut into each parameter's part.

"""
Values by parameter name, in torch's order. Its type holds no name, so a thousand cost no compilation.
It is no plain `Dict`, in which Optimisers.jl's `adjust!` and `freeze!` overflow the stack.
A serialized optimiser's state holds this type's name and fields.
"""
struct Named{V} <: AbstractDict{String, V}
    names::Vector{String}
    values::Dict{String, V}
end

Base.length(named::Named) = length(named.names)
Base.get(named::Named, name, default) = get(named.values, name, default)

function Base.iterate(named::Named{V}, i::Int = 1) where {V}
    i > length(named) && return nothing
    return Pair{String, V}(named.names[i], named.values[named.names[i]]), i + 1
end

# Only under the names that it has. A part of a vector is written, not replaced.
Base.setindex!(named::Named, value, name) = (named[name]; named.values[name] = value; named)

function Base.setindex!(named::Named{<:AbstractArray}, values, name)
    part = named[name]
    size(values) == size(part) ||
        throw(DimensionMismatch("\"$name\" must be given an array of size $(size(part))."))
    part .= values
    return named
end

function named_parts(obj::Objective{T}, vector::Symbol) where {T}
    flat = getproperty(obj, vector)
    return get!(obj.named, vector) do
        parts = Dict{String, AbstractArray{T}}(
            name => shaped_part(flat, obj.layout[name], size, strides)
            for (name, size, strides) in obj.shapes
        )
        Named(map(first, obj.shapes), parts)
    end::Named{AbstractArray{T}}
end

"The axes are torch's, reversed, whatever their order in memory."
function shaped_part(flat::AbstractVector, range, size::Vector{Int}, strides::Vector{Int})
    long = findall(>(1), size)
    order = issorted(strides[long]) ? collect(eachindex(size)) : sortperm(strides)
    dense = dense_part(flat, range, Tuple(size[order]))
    return issorted(order) ? dense : PermutedDimsArray(dense, invperm(order))
end

dense_part(flat::AbstractVector, range, size::Dims) = reshape(view(flat, range), size)

# A view of a handle is no `DenseArray`, which BLAS and many optimisers ask for.
dense_part(flat::PackedHandle{<:Any, 1}, range, size::Dims) = part_of(flat, range, size)
