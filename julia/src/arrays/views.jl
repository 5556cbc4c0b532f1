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
    chosen = to_indices(a, map(i -> i isa AnyTorchArray ? Array(i) : i, indices))
    checkbounds(a, chosen...)
    is_rising(i) = i isa Integer || i isa AbstractRange{<:Integer} && step(i) > 0
    if length(chosen) == 1 && ndims(a) != 1
        is_packed(a.size, a.strides) && return view(vec(a), linear(a, only(chosen)))
        throw(untraceable(
            "take one index for all its axes unless it is packed, as a `copy` is",
        ))
    end
    all(is_rising, chosen) || return picked(a, chosen)
    size = Tuple(length(i) for i in chosen if !(i isa Integer))
    size == a.size && return a
    refuse_if_split(a, "take a view of")
    steps = ntuple(axis -> axis <= ndims(a) ? a.strides[axis] : 1, length(chosen))
    strides = Tuple(step(i) * s for (i, s) in zip(chosen, steps) if !(i isa Integer))
    start = prod(size) == 0 ? 0 : sum(map((i, s) -> (first(i) - 1) * s, chosen, steps))
    return restrided(a, a.offset + start, size, strides)
end

linear(a::TorchArray, index) = eltype(index) <: CartesianIndex ?
    LinearIndices(a)[collect(index)] :
    index

"Falling ranges, masks and lists. As lists, they keep Base from taking the view for a strided one."
function picked(a::TorchArray, indices::Tuple)
    refuse_if_split(a, "take a view of")
    length(indices) == ndims(a) && all(i -> eltype(i) <: Integer, indices) ||
        throw(untraceable("be indexed by anything but one list or range for each axis"))
    return SubArray(a, map(i -> i isa Integer ? Int(i) : Int.(collect(i)), indices))
end

function Base.reverse(a::TorchArray; dims = :)
    is_reversed(axis) = dims === (:) || axis in dims
    return a[(is_reversed(i) ? (n:-1:1) : (:) for (i, n) in enumerate(size(a)))...]
end

Base.reverse(a::TorchArray{<:Any, 1}; dims = :) = a[end:-1:1]

function Base.PermutedDimsArray(a::TorchArray, order)
    length(order) == ndims(a) && isperm(order) ||
        throw(ArgumentError("$order is no order of $(ndims(a)) axes"))
    issorted(order) || refuse_if_split(a, "transpose")
    return restrided(a, a.offset, a.size[collect(order)], a.strides[collect(order)])
end

Base.permutedims(a::TorchArray, order) = copy(PermutedDimsArray(a, order))
Base.transpose(a::TorchArray{<:Any, 2}) = PermutedDimsArray(a, (2, 1))
Base.adjoint(a::TorchArray{<:Real, 2}) = transpose(a)

# Indexing

is_scalar(indices::Tuple) = all(i -> i isa Union{Integer, CartesianIndex}, indices)

function refuse_scalar(a::TorchArray)
    throw(untraceable(
        "be read or written one element at a time (scalar indexing), as by " *
            "`$(outermost_call())`; its memory is on $(place_of(a).device)",
    ))
end

function Base.getindex(a::TorchArray, indices...)
    is_scalar(indices) && refuse_scalar(a)
    is_linear = length(indices) == 1 && !is_packed(a.size, a.strides) && ndims(a) > 1
    return copy(view(is_linear ? strided(vec(a)) : a, indices...))
end

function Base.setindex!(a::TorchArray, values, indices...)
    is_scalar(indices) && refuse_scalar(a)
    part = view(a, indices...)
    setindex_shape_check(values, size(part)...)
    part .= reshape(values isa Wrapped ? strided(values) : values, size(part))
    return a
end
