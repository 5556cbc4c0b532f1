# Factorisations and other functions of a whole matrix. `pybridge/_kernels/linalg.py` has their table.

"Fill `results` by the function `name`, computed as `T` or wider. Gives LAPACK's `info`."
function compute!(name::String, results::Tuple, T::Type, args...)
    operand(x) = x isa AbstractArray ? Operand(refuse_if_split(x, "take `$name` of")) : x
    wide = T <: Integer ? T : promote_type(T, Float32)
    operands = map(operand, args)
    return ask_torch(
        :compute_into,
        name,
        Any[results...],
        torch_dtype(wide),
        operands...,
    )::Int
end

function matrix_function(name::String, a::TorchMatrix, options...)
    result = similar(a)
    compute!(name, (result,), eltype(a), a, options...)
    return result
end

LinearAlgebra.triu(a::TorchMatrix, k::Integer = 0) = matrix_function("triu", a, k)
LinearAlgebra.tril(a::TorchMatrix, k::Integer = 0) = matrix_function("tril", a, k)

"As floats, which LAPACK would refuse if any were not finite."
function factorable(a::AnyTorchArray)
    values = strided(a)
    all(isfinite, values) || throw(ArgumentError("matrix contains Infs or NaNs"))
    return eltype(a) <: Integer ? float.(values) : values
end

new_vector(a::TorchArray, n::Integer) = similar(a, real(eltype(a)), n)

LinearAlgebra.issymmetric(a::TorchMatrix) = a == strided(transpose(a))
LinearAlgebra.ishermitian(a::TorchMatrix) = a == strided(a')

"Julia's `A * A'` is exactly Hermitian, and torch's may be so only to rounding."
function is_hermitian(a::AnyTorchArray)
    LinearAlgebra.checksquare(a)
    a isa Hermitian && return true
    a isa Symmetric && eltype(a) <: Real && return true
    return isempty(a) ||
        maximum(abs, a .- a') <= 8eps(float(real(eltype(a)))) * maximum(abs, a)
end

function singular_parts(a::TorchMatrix; full::Bool = false, alg = nothing)
    (m, n), k = size(a), minimum(size(a))
    parts = similar(a, m, full ? m : k), new_vector(a, k), similar(a, full ? n : k, n)
    compute!("svd", parts, eltype(a), a, full)
    return LinearAlgebra.SVD(parts...)
end

function singular_values(a::TorchMatrix)
    values = new_vector(a, minimum(size(a)))
    compute!("svdvals", (values,), eltype(a), a)
    return values
end

"torch would give any other matrix complex values, in no order. So Julia's own are taken."
function eigen_parts(wrapped::AnyTorchArray; sortby = identity, options...)
    a = factorable(wrapped)
    if !is_hermitian(wrapped) || sortby ∉ (identity, nothing)
        sorting = sortby === identity ? (;) : (; sortby)
        values, vectors = LinearAlgebra.eigen(Array(a); sorting..., options...)
        return LinearAlgebra.Eigen(beside(a, values), beside(a, vectors))
    end
    parts = new_vector(a, size(a, 1)), similar(a)
    compute!("eigen", parts, eltype(a), a)
    return LinearAlgebra.Eigen(parts...)
end

function cholesky_parts(wrapped::AnyTorchArray; check::Bool = true)
    a = float(strided(wrapped))
    upper = similar(a)
    info = is_hermitian(wrapped) ? compute!("cholesky", (upper,), eltype(a), a) : -1
    check && info != 0 && throw(LinearAlgebra.PosDefException(info))
    return LinearAlgebra.Cholesky(upper, 'U', info)
end

"`f` of a Hermitian matrix, by its eigenvalues. Julia's result would be complex if any were `too_low`."
function by_eigenvalues(f, a::AnyTorchArray, name::String; too_low = <(0))
    is_hermitian(a) || throw(untraceable("take `$name` of a matrix that is not symmetric"))
    (; values, vectors) = eigen_parts(a)
    too_low(minimum(values) / maximum(abs, values)) &&
        throw(untraceable(
            "take `$name` of a matrix with a negative eigenvalue (add `ϵ * I`)",
        ))
    result = (vectors .* transpose(f.(max.(values, 0)))) * vectors'
    return a isa Hermitian ?
        Hermitian(result) :
        a isa Symmetric ? Symmetric(result) : result
end

function matrix_power(a::AnyTorchArray, p::Real)
    isinteger(p) || return by_eigenvalues(x -> x^p, a, "^")
    return power_by_squaring(p < 0 ? strided(inv(a)) : strided(a), abs(Int(p)))
end

"Of a square matrix, `a \\ b`, or with no `b` its inverse."
function solved(a::TorchMatrix, b::TorchArray...)
    T = float(promote_type(eltype(a), map(eltype, b)...))
    result = similar(last((a, b...)), T)
    info = compute!(isempty(b) ? "inv" : "solve", (result,), T, a, b...)
    return info == 0 ? result : throw(LinearAlgebra.SingularException(info))
end

function pseudoinverse(
    a::TorchMatrix;
    atol::Real = 0,
    rtol::Real = atol > 0 ? 0 : eps(real(eltype(a))) * minimum(size(a)),
)
    result = similar(a, reverse(size(a)))
    compute!("pinv", (result,), eltype(a), a, Float64(atol), Float64(rtol))
    return result
end

left_divided(a, b) = computed(lazy_quotient(a, b))

"`a \\ b`, as a broadcast that has not yet run if `a` is diagonal."
function lazy_quotient(@nospecialize(a), @nospecialize(b))
    size(a, 1) == size(b, 1) ||
        throw(DimensionMismatch("cannot divide $(size(b)) by $(size(a)) from the left"))
    like = innermost(a isa AnyTorchArray ? a : b)
    a isa Diagonal && return Broadcast.broadcasted(/, b, nonzero(beside(like, parent(a))))
    right = beside(like, b)
    if a isa Union{Triangles...}
        nonzero(diagonal(parent(a)))
        result = similar(right, float(promote_type(eltype(a), eltype(b))))
        compute!(
            "solve_triangle",
            (result,),
            eltype(result),
            parent(a),
            right,
            a isa UpperTriangular,
        )
        return result
    end
    left = beside(like, a)
    return allequal(size(a)) ? solved(left, right) : pseudoinverse(factorable(left)) * right
end

# QR

"The `Q` of `qr`. As Julia's, it is square, but `Matrix(Q)` has only as many columns as are needed."
struct OrthogonalFactor{T}
    thin::TorchArray{T, 2}
    source::TorchArray{
        T,
        2,
    } # a copy, from which the other columns are found if they are asked for
end

function qr_parts(a::TorchMatrix, full::Bool)
    (m, n), k = size(a), full ? size(a, 1) : minimum(size(a))
    parts = similar(a, m, k), similar(a, k, n)
    compute!("qr", parts, eltype(a), a, full)
    return parts
end

struct QRFactors{T}
    Q::OrthogonalFactor{T}
    R::TorchArray{T, 2}
end

function qr_factors(a::TorchMatrix)
    thin, R = qr_parts(a, false)
    return QRFactors(OrthogonalFactor(thin, allequal(size(thin)) ? thin : copy(a)), R)
end

Base.iterate(F::QRFactors, state...) = iterate((F.Q, F.R), state...)

function Base.:\(F::QRFactors, b::AbstractVecOrMat)
    return (allequal(size(F.R)) ? UpperTriangular(F.R) : F.R) \ (F.Q.thin' * b)
end

square(Q::OrthogonalFactor) = Q.source === Q.thin ? Q.thin : first(qr_parts(Q.source, true))

Base.eltype(::Type{OrthogonalFactor{T}}) where {T} = T
Base.size(Q::OrthogonalFactor, axis...) = size(
    CartesianIndices((axes(Q.thin, 1), axes(Q.thin, 1))),
    axis...,
)
Base.lastindex(Q::OrthogonalFactor, axis::Integer) = size(Q, axis)
Base.getindex(Q::OrthogonalFactor, indices...) = square(Q)[indices...]
Base.adjoint(Q::OrthogonalFactor) = square(Q)'
Base.collect(Q::OrthogonalFactor) = Array(square(Q))
Base.broadcastable(Q::OrthogonalFactor) = square(Q)
Base.copyto!(dest::AbstractArray, Q::OrthogonalFactor) = copyto!(dest, square(Q))
(::Type{A})(Q::OrthogonalFactor) where {A <: Array} = A(Q.thin)
Base.:*(Q::OrthogonalFactor, b::AbstractVecOrMat) = (
    size(b, 1) == size(Q.thin, 2) ? Q.thin : square(Q)
) *
    b
Base.:*(a::AbstractMatrix, Q::OrthogonalFactor) = a * square(Q)

# The table

for W in (TorchMatrix, Reshaped{2}, Mirrored...)
    @eval begin
        LinearAlgebra.svd(a::$W; options...) = singular_parts(factorable(a); options...)
        LinearAlgebra.svdvals(a::$W) = singular_values(factorable(a))
        LinearAlgebra.eigen(a::$W; options...) = eigen_parts(a; options...)
        LinearAlgebra.eigvals(a::$W; options...) = eigen_parts(a; options...).values
        LinearAlgebra.eigvecs(a::$W; options...) = eigen_parts(a; options...).vectors
        LinearAlgebra.qr(a::$W) = qr_factors(float(strided(a)))
        LinearAlgebra.cholesky(a::$W; options...) = cholesky_parts(a; options...)
        LinearAlgebra.isposdef(a::$W) = LinearAlgebra.issuccess(cholesky_parts(
            a;
            check = false,
        ))
        LinearAlgebra.pinv(a::$W; options...) = pseudoinverse(factorable(a); options...)
        Base.inv(a::$W) = (LinearAlgebra.checksquare(a); solved(strided(a)))
        Base.sqrt(a::$W) = by_eigenvalues(
            sqrt,
            a,
            "sqrt";
            too_low = <(-eps(float(real(eltype(a))))),
        )
        Base.exp(a::$W) = matrix_function("exp", factorable(a))
        Base.:^(a::$W, p::Integer) = matrix_power(a, p)
        Base.:^(a::$W, p::Real) = matrix_power(a, p)
        function LinearAlgebra.opnorm(a::$W, p::Real = 2)
            p in (1, 2, Inf) ||
                throw(ArgumentError("invalid p-norm p=$p. Valid: 1, 2, Inf"))
            return maximum(
                p == 2 ? LinearAlgebra.svdvals(a) : sum(abs, a; dims = p == 1 ? 1 : 2),
            )
        end
    end
end

# Julia leaves the argument of these in no defined state.
for (f!, f) in (:svd! => :svd, :eigen! => :eigen, :qr! => :qr)
    @eval LinearAlgebra.$f!(a::TorchMatrix; options...) = LinearAlgebra.$f(a; options...)
end

LinearAlgebra.triu!(a::TorchMatrix, k::Integer) = a .= triu(a, k)
LinearAlgebra.tril!(a::TorchMatrix, k::Integer) = a .= tril(a, k)

for A in (
        TorchMatrix,
        Mirrored...,
        Triangles...,
        TorchDiagonal,
        Matrix,
        HostDiagonal,
    ), B in (TorchMatrix, TorchVector, Matrix, Vector)
    A <: AnyTorchArray || B <: AnyTorchArray || continue
    @eval Base.:\(a::$A, b::$B) = left_divided(a, b)
    B <: AbstractMatrix &&
        @eval Base.:/(b::$B, a::$A) = copy(left_divided(copy(a'), copy(b'))')
end

for W in Triangles
    @eval Base.inv(a::$W) = $(nameof(W))(a \ one(parent(a)))
end

const TorchCholesky{T} = LinearAlgebra.Cholesky{T, TorchArray{T, 2}}

for T in (Float32, Float64)
    @eval Base.inv(F::TorchCholesky{$T}) = F \ one(F.factors)
    @eval Base.:\(F::TorchCholesky{$T}, b::Union{TorchMatrix, TorchVector}) = F.U \
        (F.U' \ b)
end

const TorchSVD{T} = LinearAlgebra.SVD{T, T, TorchArray{T, 2}, TorchArray{T, 1}}

for T in (Float32, Float64)
    @eval function Base.:\(F::TorchSVD{$T}, b::Union{TorchMatrix, TorchVector})
        least, k = eps($T) * maximum(F.S), length(F.S)
        inverse = map(σ -> σ > least ? inv(σ) : zero(σ), F.S)
        return view(F.Vt, 1:k, :)' * (inverse .* (view(F.U, :, 1:k)' * b))
    end
end
