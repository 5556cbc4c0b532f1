# The forms of `*` and `\` that write their result in place, by which iterative solvers scale and
# precondition. Each pair of kinds has a method, or it would be ambiguous with Julia's own.

LinearAlgebra.rmul!(a::TorchArray, factor::Number) = a .*= factor
LinearAlgebra.lmul!(factor::Number, a::TorchArray) = a .*= factor
LinearAlgebra.rdiv!(a::TorchArray, divisor::Number) = a ./= divisor
LinearAlgebra.ldiv!(divisor::Number, a::TorchArray) = a ./= divisor

function LinearAlgebra.mul!(c::TorchArray, s::Number, a::TorchArray, α::Number, β::Number)
    return LinearAlgebra.axpby!(α * s, a, β, c)
end

function LinearAlgebra.mul!(c::TorchArray, a::TorchArray, s::Number, α::Number, β::Number)
    return LinearAlgebra.axpby!(α * s, a, β, c)
end

function LinearAlgebra.mul!(
    c::TorchMatrix,
    column::TorchVector,
    row::AdjOrTrans{<:Any, <:TorchVector},
    α::Number,
    β::Number,
)
    return combine!(c, Broadcast.broadcasted(*, column, row), α, β)
end

for S in (TorchDiagonal, HostDiagonal, Triangles...)
    for (C, A, B) in (
            (TorchVector, S, TorchVector),
            (TorchMatrix, S, TorchMatrix),
            (TorchMatrix, TorchMatrix, S),
        )
        @eval LinearAlgebra.mul!(c::$C, a::$A, b::$B) = LinearAlgebra.mul!(
            c,
            a,
            b,
            true,
            false,
        )
        @eval function LinearAlgebra.mul!(c::$C, a::$A, b::$B, α::Number, β::Number)
            return combine!(c, lazy_product(a, b), α, β)
        end
    end
    for B in (TorchVector, TorchMatrix)
        @eval LinearAlgebra.lmul!(a::$S, b::$B) = LinearAlgebra.mul!(b, a, b)
        @eval LinearAlgebra.ldiv!(a::$S, b::$B) = LinearAlgebra.ldiv!(b, a, b)
        @eval LinearAlgebra.ldiv!(c::$B, a::$S, b::$B) = combine!(
            c,
            lazy_quotient(a, b),
            true,
            false,
        )
    end
    @eval LinearAlgebra.rmul!(a::TorchMatrix, b::$S) = LinearAlgebra.mul!(a, a, b)
    @eval LinearAlgebra.rdiv!(a::TorchMatrix, b::$S) = a .= a / b
end

for T in (Float32, Float64), N in 1:2, F in (TorchCholesky{T}, TorchSVD{T}, QRFactors{T})
    B = TorchArray{T, N}
    @eval LinearAlgebra.ldiv!(c::$B, a::$F, b::$B) = combine!(c, a \ b, true, false)
    @eval LinearAlgebra.ldiv!(a::$F, b::$B) = LinearAlgebra.ldiv!(b, a, b)
end

function LinearAlgebra.rotate!(x::TorchVector, y::TorchVector, c, s)
    old = copy(x)
    return combine!(x, y, s, c), combine!(y, old, -conj(s), c)
end

function LinearAlgebra.reflect!(x::TorchVector, y::TorchVector, c, s)
    old = copy(x)
    return combine!(x, y, s, c), combine!(y, old, conj(s), -c)
end
