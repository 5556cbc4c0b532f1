# Views, each a `TorchArray` on the same storage, and the indexing that is built on them.

function restrided(
    a::TorchArray{T},
    offset::Int,
    size::Dims{N},
    strides::Dims{N},
) where {T, N}
    check_live(a)
    return TorchArray{T, N}(a.ref, offset, size, strides)
end

function Base.reshape(a::TorchArray, size::Dims)
    prod(size) == length(a) ||
        throw(DimensionMismatch("cannot reshape $(length(a)) elements to the size $size"))
    size == a.size && return a
    is_packed(a.size, a.strides) || return ReshapedArray(a, size, ())
    return restrided(a, a.offset, size, packed_strides(size))
end

function Base.view(a::TorchArray, indices...)
    chosen = to_indices(a, indices)
    if !all(i -> i isa Integer || i isa AbstractRange{<:Integer} && step(i) > 0, chosen)
        throw(untraceable("be indexed by anything but integers, colons and rising ranges"))
    end
    checkbounds(a, chosen...)
    if length(chosen) == 1 && ndims(a) != 1
        is_packed(a.size, a.strides) && return view(vec(a), only(chosen))
        throw(untraceable(
            "take one index for all its axes unless it is packed, as a `copy` is",
        ))
    end
    size = Tuple(length(i) for i in chosen if !(i isa Integer))
    size == a.size && return a
    refuse_if_split(a, "take a view of")
    steps = ntuple(axis -> axis <= ndims(a) ? a.strides[axis] : 1, length(chosen))
    strides = Tuple(step(i) * s for (i, s) in zip(chosen, steps) if !(i isa Integer))
    start = prod(size) == 0 ? 0 : sum(map((i, s) -> (first(i) - 1) * s, chosen, steps))
    return restrided(a, a.offset + start, size, strides)
end

function Base.PermutedDimsArray(a::TorchArray, order)
    length(order) == ndims(a) && isperm(order) ||
        throw(ArgumentError("$order is no order of $(ndims(a)) axes"))
    issorted(order) || refuse_if_split(a, "transpose")
    return restrided(a, a.offset, a.size[collect(order)], a.strides[collect(order)])
end

Base.permutedims(a::TorchArray, order) = copy(PermutedDimsArray(a, order))
Base.transpose(a::TorchArray{<:Any, 2}) = PermutedDimsArray(a, (2, 1))
Base.adjoint(a::TorchArray{<:Real, 2}) = transpose(a)

"What Base wraps because no strides describe it, or because a row is no matrix."
const Wrapped = Union{
    Adjoint{<:Any, <:TorchArray},
    Transpose{<:Any, <:TorchArray},
    ReshapedArray{<:Any, <:Any, <:TorchArray},
}

const AnyTorchArray = Union{TorchArray, Wrapped}

"The values of `a` as a `TorchArray`, which may be a copy."
strided(a::TorchArray) = a

function strided(a::ReshapedArray)
    flat = similar(parent(a), length(a))
    reshape(flat, size(parent(a))) .= parent(a)
    return reshape(flat, size(a))
end

function strided(a::Union{Adjoint, Transpose})
    inner = a isa Adjoint && eltype(a) <: Complex ? conj.(parent(a)) : parent(a)
    ndims(inner) == 2 && return transpose(inner)
    refuse_if_split(inner, "transpose")
    return restrided(inner, inner.offset, size(a), (1, only(inner.strides)))
end

# Indexing

is_scalar(a::TorchArray, indices) = all(i -> i isa Integer, to_indices(a, indices))

function refuse_scalar(a::TorchArray)
    throw(untraceable(
        "be read or written one element at a time (scalar indexing), as by " *
            "`$(outermost_call())`; its memory is on $(place_of(a).device)",
    ))
end

function Base.getindex(a::TorchArray, indices...)
    return is_scalar(a, indices) ? refuse_scalar(a) : copy(view(a, indices...))
end

function Base.setindex!(a::TorchArray, values, indices...)
    is_scalar(a, indices) && refuse_scalar(a)
    part = view(a, indices...)
    setindex_shape_check(values, size(part)...)
    copyto!(part, values)
    return a
end
