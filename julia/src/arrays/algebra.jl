# Sums and products of `TorchArray`s as vectors and matrices.

function LinearAlgebra.axpy!(α::Number, x::TorchArray, y::TorchArray)
    return LinearAlgebra.axpby!(α, x, true, y)
end

function LinearAlgebra.axpby!(α::Number, x::TorchArray, β::Number, y::TorchArray)
    return combine!(y, reshape(x, size(y)), α, β)
end

"`y = α * x + β * y`. As in BLAS, an array whose factor is 0 is not read, so it may hold anything."
function combine!(y::AbstractArray, x, α::Number, β::Number)
    axes(x) == axes(y) ||
        throw(DimensionMismatch("a result of size $(size(x)) does not fit $(size(y))"))
    term(factor, a) = iszero(factor) ? false : Broadcast.broadcasted(*, factor, a)
    return y .= term(α, x) .+ term(β, y)
end

LinearAlgebra.axpy!(α::Number, x::TorchArray, y::Array) = LinearAlgebra.axpy!(
    α,
    Array(x),
    y,
)

function LinearAlgebra.axpby!(α::Number, x::TorchArray, β::Number, y::Array)
    return LinearAlgebra.axpby!(α, Array(x), β, y)
end

# Diagonals

const TorchMatrix = TorchArray{<:Any, 2}
const TorchVector = TorchArray{<:Any, 1}

function plus_identity(a::TorchMatrix, λ::Number)
    LinearAlgebra.checksquare(a)
    result = similar(a, promote_type(eltype(a), typeof(λ))) .= a
    diagonal(result) .+= λ
    return result
end

Base.:+(a::TorchArray{T, 2}, J::UniformScaling{S}) where {T, S <: Number} = plus_identity(
    a,
    J.λ,
)
Base.:-(J::UniformScaling, a::TorchMatrix) = -a + J

for W in (:Symmetric, :Hermitian)
    @eval function Base.:+(a::$W{<:Any, <:TorchArray}, J::UniformScaling{<:Real})
        return $W(plus_identity(parent(a), J.λ), Symbol(a.uplo))
    end
end

Base.one(a::TorchMatrix) = plus_identity(zero(a), true)
LinearAlgebra.diagm(v::TorchVector) = strided(Diagonal(v))

for W in (TorchMatrix, Mirrored...)
    @eval LinearAlgebra.diag(a::$W, k::Integer = 0) = copy(diagonal(strided(a), k))
    @eval LinearAlgebra.tr(a::$W) = (
        LinearAlgebra.checksquare(a);
        sum(diagonal(strided(a)))
    )
end

Base.inv(d::TorchDiagonal) = Diagonal(inv.(nonzero(parent(d))))

"A diagonal that is to be divided by."
function nonzero(v::TorchVector)
    any(iszero, v) && throw(LinearAlgebra.SingularException(findfirst(iszero, Array(v))))
    return v
end

# Products. Julia's `*` comes to `mul!`, with a result that is like one of the factors.

const HostDiagonal = Diagonal{<:Any, <:Vector}
const HostMatrix = Union{Matrix, AdjOrTrans{<:Any, <:Array}, Symmetric{<:Any, <:Matrix}}
const MatrixFactor = Union{TorchMatrix, Reshaped{2}, Picked{2}, Flipped..., Mirrored...}
const VectorFactor = Union{TorchVector, Reshaped{1}, Picked{1}}

for (N, Ours, Hosts) in (
        (2, MatrixFactor, HostMatrix),
        (2, VectorFactor, Vector),
        (1, VectorFactor, Vector),
    )
    @eval function LinearAlgebra.mul!(
        c::TorchArray{<:Any, $N},
        a::Union{MatrixFactor, HostMatrix},
        b::Union{$Ours, $Hosts},
        α::Number,
        β::Number,
    )
        return multiply!(c, beside(c, a), beside(c, b), α, β)
    end
    for (A, B) in ((MatrixFactor, Union{Ours, Hosts}), (HostMatrix, Ours))
        @eval function LinearAlgebra.mul!(
            c::Array{<:Any, $N},
            a::$A,
            b::$B,
            α::Number,
            β::Number,
        )
            there = beside(innermost(a isa AnyTorchArray ? a : b), c)
            return copyto!(c, LinearAlgebra.mul!(there, a, b, α, β))
        end
    end
end

# Each pair of kinds has a method, since one for their union would be ambiguous with Julia's own.
for A in (TorchDiagonal, HostDiagonal, Triangles...), B in (
        TorchMatrix,
        Reshaped{2},
        TorchVector,
        Matrix,
        Vector,
    )
    A <: AnyTorchArray || B <: AnyTorchArray || continue
    @eval Base.:*(a::$A, b::$B) = structured_product(a, b)
    B <: AbstractMatrix && @eval Base.:*(b::$B, a::$A) = structured_product(b, a)
end

for A in Triangles, B in Triangles
    @eval Base.:*(a::$A, b::$B) = structured_product(a, b)
end

computed(x) = x isa Broadcasted ? copy(Broadcast.instantiate(x)) : x
structured_product(a, b) = computed(lazy_product(a, b))

"`a * b`, as a broadcast that has not yet run if either is diagonal."
function lazy_product(@nospecialize(a), @nospecialize(b))
    size(a, 2) == size(b, 1) ||
        throw(DimensionMismatch("cannot multiply $(size(a)) by $(size(b))"))
    like = innermost(a isa AnyTorchArray ? a : b)
    a isa Diagonal && return Broadcast.broadcasted(*, beside(like, parent(a)), b)
    b isa Diagonal && return Broadcast.broadcasted(*, a, transpose(beside(like, parent(b))))
    return beside(like, a) * beside(like, b)
end

for A in (TorchMatrix, TorchDiagonal, Mirrored..., Triangles...)
    @eval function LinearAlgebra.dot(x::TorchVector, a::$A, y::TorchVector)
        return LinearAlgebra.dot(x, a * y)
    end
end

for W in (Adjoint, Transpose)
    @eval Base.:*(x::$W{<:Any, <:TorchVector}, d::TorchDiagonal, y::TorchVector) = x *
        (d * y)
end

function LinearAlgebra.kron(a::TorchMatrix, b::TorchMatrix)
    (m, n), (p, q) = size(a), size(b)
    return reshape(reshape(b, p, 1, q, 1) .* reshape(a, 1, m, 1, n), p * m, q * n)
end

LinearAlgebra.kron(a::TorchVector, b::TorchVector) = vec(b .* transpose(a))

function multiply!(@nospecialize(c::TorchArray), @nospecialize(a), @nospecialize(b), α, β)
    foreach(x -> refuse_if_split(x, "take a matrix product of"), (a, b, c))
    (size(c, 1), size(a, 2), size(c, 2)) == (size(a, 1), size(b, 1), size(b, 2)) ||
        throw(DimensionMismatch("cannot multiply $(size(a)) by $(size(b)) into $(size(c))"))
    any(x -> overlaps(Operand(x), Operand(c)), (a, b)) &&
        throw(ArgumentError(
            "the product cannot be stored in one of its factors. Use a `copy`.",
        ))
    iszero(α) && return iszero(β) ? fill!(c, false) : c .*= β # whatever NaNs they hold
    T = promote_type(eltype(a), eltype(b), eltype(c))
    factors = Operand(a), Operand(b), widest(T(α)), widest(T(β))
    ask_torch(:multiply_into, write_now(c), factors..., torch_dtype(T))
    return c
end
