# Julia's wrappers around a `TorchArray`. Each stays a view, and is made `strided` when it is used.

const Reshaped{N} = ReshapedArray{<:Any, N, <:TorchArray}
const Picked{N} = SubArray{<:Any, N, <:TorchArray} # by indices that no strides describe
const Reinterpreted{N} = ReinterpretArray{<:Any, N, <:Any, <:TorchArray}
const Flippable = Union{TorchArray, Reshaped, Picked}

const Flipped = (Adjoint{<:Any, <:Flippable}, Transpose{<:Any, <:Flippable})
const Triangles = (
    UpperTriangular{<:Any, <:TorchArray},
    LowerTriangular{<:Any, <:TorchArray},
)
const TorchDiagonal = Diagonal{<:Any, <:TorchArray}

# By element type, as Julia's own methods are, or ours would be ambiguous with them.
const Mirrored = (
    (W{T, TorchArray{T, 2}} for W in (Symmetric, Hermitian) for T in (Float32, Float64))...,
    (Hermitian{T, TorchArray{T, 2}} for T in (ComplexF32, ComplexF64))...
)

const Structured = Union{Mirrored..., Triangles..., TorchDiagonal}
const Wrapped = Union{Reshaped, Picked, Reinterpreted, Flipped..., Structured}
const AnyTorchArray = Union{TorchArray, Wrapped}

"The `TorchArray` whose memory `a` shows."
innermost(a::TorchArray) = a
innermost(a::Wrapped) = innermost(parent(a))

"The values of `a` as a `TorchArray`, which may be a copy."
strided(a::TorchArray) = a

function strided(a::Reshaped)
    flat = similar(parent(a), length(a))
    reshape(flat, size(parent(a))) .= parent(a)
    return reshape(flat, size(a))
end

function strided(a::Union{Flipped...})
    values = strided(parent(a))
    inner = a isa Adjoint && eltype(a) <: Complex ? conj.(values) : values
    ndims(inner) == 2 && return transpose(inner)
    refuse_if_split(inner, "transpose")
    return restrided(inner, inner.offset, size(a), (1, only(inner.strides)))
end

function strided(a::Picked)
    values = similar(parent(a), size(a))
    ask_torch(:take_into, values, Operand(parent(a)), index_lists(a))
    return values
end

index_lists(a::Picked) = Any[Int[vec(collect(i));] for i in parentindices(a)]

function strided(a::Reinterpreted)
    size(a) == size(parent(a)) ||
        throw(untraceable("be seen by `reinterpret` as elements of another size"))
    return reinterpret.(eltype(a), parent(a))
end

function strided(a::TorchDiagonal)
    whole = zero(similar(refuse_if_split(parent(a), "make a matrix of"), size(a)))
    diagonal(whole) .= parent(a)
    return whole
end

strided(a::Union{Triangles...}) = a isa UpperTriangular ? triu(parent(a)) : tril(parent(a))

for W in Triangles
    @eval Base.copy(a::$W) = $(nameof(W))(copy(parent(a)))
end

function strided(a::Union{Mirrored...})
    return matrix_function("mirrored", parent(a), a.uplo == 'U', a isa Hermitian)
end

"A view of diagonal `k`."
function diagonal(a::TorchArray{<:Any, 2}, k::Integer = 0)
    refuse_if_split(a, "reach the diagonal of")
    start = max(-k, 0), max(k, 0)
    count = max(minimum(size(a) .- start), 0)
    offset = count == 0 ? 0 : sum(start .* a.strides)
    return restrided(a, a.offset + offset, (count,), (sum(a.strides),))
end

"Write `values`, which have the size and type of `a`, to the array inside it."
unwrap!(a::TorchArray, values) = a .= values
unwrap!(a::Reshaped, values) = parent(a) .= reshape(values, size(parent(a)))
unwrap!(a::Reinterpreted, values) = parent(a) .= reinterpret(eltype(parent(a)), values)

function unwrap!(a::Union{Flipped...}, values)
    flipped = strided(a isa Adjoint ? adjoint(values) : transpose(values))
    return unwrap!(parent(a), reshape(flipped, size(parent(a))))
end

function unwrap!(a::Picked, values)
    lists = index_lists(a)
    all(allunique, lists) || throw(untraceable("be written through an index that repeats"))
    return ask_torch(:put_into, write_now(parent(a)), Operand(values), lists)
end

function unwrap!(a::Structured, _)
    throw(untraceable(
        "be written through a `$(nameof(typeof(a)))`, but only through its `parent`",
    ))
end

# A part of a wrapper that cannot be a view of one `TorchArray` is read from its values.
for W in (Reshaped, Picked, Reinterpreted, Mirrored..., Triangles..., TorchDiagonal)
    @eval function Base.getindex(
        a::$W,
        i::Union{Colon, AbstractArray},
        others::Union{Integer, Colon, AbstractArray}...,
    )
        return strided(a)[i, others...]
    end
    @eval Base.getindex(a::$W, i::Integer, j::Union{Colon, AbstractArray}) = strided(
        a,
    )[i, j]
end
