# Reductions and matrix products of `TorchArray`s.

const Reducible = Union{AnyTorchArray, Broadcasted{<:TorchStyle}}

function reduction_name(@nospecialize(op))
    op in (+, add_sum) && return "sum"
    op in (*, mul_prod) && return "prod"
    op in (max, |) && return "amax"
    op in (min, &) && return "amin"
    throw(untraceable("be reduced by `$op`, but only by +, *, max, min, & and |"))
end

"The type of the result, and the type in which it is gathered."
function reduction_types(@nospecialize(op), T::Type)
    op in (&, |) && T !== Bool && throw(untraceable("reduce $T by `$op`, but only Bool"))
    result = typeof(op(one(T), one(T)))
    return result, result <: AbstractFloat && sizeof(result) < 4 ? Float32 : result
end

function reduced(
    @nospecialize(f),
    @nospecialize(op),
    @nospecialize(sources::Tuple),
    dims,
    init,
)
    name, bc = reduction_name(op),
        Broadcast.instantiate(Broadcast.broadcasted(f, sources...))
    dims === (:) || return reduced_along(name, op, bc, dims, init)
    reading = Reading(size(bc))
    node = as_node(element_of(bc, reading))
    T, wide = reduction_types(op, node.type)
    options = init === nothing ? (;) : (; init)
    prod(reading.size) == 0 &&
        return mapreduce(f, op, map(a -> eltype(a)[], reading.arrays)...; options...)
    place = place_of(first(reading.arrays))
    check_places(place, reading)
    operands = Operand[load.value for load in reading.loads]
    program = program_giving(converted(node, wide), Program(; operands))
    land_before(program.operands)
    total = cross(; landing = true) do
        ask(
            :reduce_kernel,
            text_of(program),
            program.scalars,
            loop_of(program),
            name,
            place.sharding,
        )
    end
    return init === nothing ? T(total) : op(init, T(total))
end

function reduced_along(
    name::String,
    @nospecialize(op),
    @nospecialize(bc::Broadcasted),
    dims,
    init,
)
    values = is_copy(bc) && only(bc.args) isa TorchArray ? only(bc.args) : copy(bc)
    refuse_if_split(values, "reduce along some axes of")
    size = map(length, reduced_indices(axes(values), dims))
    result = similar(values, first(reduction_types(op, eltype(values))), size)
    along = Any[ndims(values) - axis for axis in 1:ndims(values) if axis in dims]
    ask_torch(:reduce_into, result, Operand(values), name, along)
    values === first(bc.args) || release!(values)
    return init === nothing ? result : broadcast!(op, result, init, result)
end

function Base.mapreduce(
    f,
    op,
    a::Reducible,
    others::AbstractArray...;
    dims = :,
    init = nothing,
)
    isempty(others) || check_sizes(a, others...)
    return reduced(f, op, (a, others...), dims, init)
end

for (f, op, empty) in ((:any, |, false), (:all, &, true), (:count, add_sum, 0))
    @eval begin
        Base.$f(test::Function, a::Reducible; dims = :) = reduced(
            test,
            $op,
            (a,),
            dims,
            $empty,
        )
        Base.$f(a::Reducible; dims = :) = $f(identity, a; dims)
    end
end

Base.:(==)(a::TorchArray, b::TorchArray) = size(a) == size(b) &&
    all(Broadcast.broadcasted(==, a, b))
Base.:(==)(a::TorchArray, b::HostArray) = Array(a) == b
Base.:(==)(a::HostArray, b::TorchArray) = b == a

function LinearAlgebra.dot(a::TorchArray, b::TorchArray)
    length(a) == length(b) ||
        throw(DimensionMismatch("the lengths differ: $(length(a)) and $(length(b))"))
    return sum(Broadcast.broadcasted(LinearAlgebra.dot, a, reshape(b, size(a))))
end

function LinearAlgebra.norm(a::TorchArray{T}, p::Real = 2) where {T}
    R = float(real(T))
    isempty(a) && return zero(R)
    p == 0 && return R(count(!iszero, a))
    isinf(p) && return R(p > 0 ? maximum(abs, a) : minimum(abs, a))
    W = promote_type(R, Float32)
    powers(scale) = sum(x -> p == 2 ? abs2(x / scale) : abs(x / scale)^W(p), a)
    scale, total = one(W), powers(one(W))
    if !(floatmin(W) / eps(W) < total < Inf)
        scale = W(LinearAlgebra.norm(a, copysign(Inf, p)))
        0 < scale < Inf || return R(scale)
        total = powers(scale)
    end
    return R(scale * total^inv(W(p)))
end

LinearAlgebra.rmul!(a::TorchArray, factor::Number) = a .*= factor
LinearAlgebra.lmul!(factor::Number, a::TorchArray) = a .*= factor

function LinearAlgebra.axpy!(α::Number, x::TorchArray, y::TorchArray)
    return LinearAlgebra.axpby!(α, x, true, y)
end

# As in BLAS, an array whose factor is 0 is not read, so it may hold anything.
function LinearAlgebra.axpby!(α::Number, x::TorchArray, β::Number, y::TorchArray)
    term(factor, a) = iszero(factor) ? false : Broadcast.broadcasted(*, factor, a)
    return y .= term(α, reshape(x, size(y))) .+ term(β, y)
end

function Base.:+(a::TorchArray{T, 2}, J::LinearAlgebra.UniformScaling{S}) where {T, S <:
    Number}
    n = LinearAlgebra.checksquare(refuse_if_split(a, "reach the diagonal of"))
    result = similar(a, promote_type(T, S)) .= a
    view(result, 1:(n + 1):(n * n)) .+= J.λ
    return result
end

Base.:-(J::LinearAlgebra.UniformScaling, a::TorchArray{<:Any, 2}) = -a + J

const Factor{N} = Union{TorchArray{<:Any, N}, ReshapedArray{<:Any, N, <:TorchArray}}
const MatrixFactor = Union{Factor{2}, AdjOrTrans{<:Any, <:TorchArray}}

for (C, B) in (
        (TorchArray{<:Any, 2}, MatrixFactor),
        (TorchArray{<:Any, 2}, Factor{1}),
        (TorchArray{<:Any, 1}, Factor{1}),
    )
    @eval function LinearAlgebra.mul!(c::$C, a::MatrixFactor, b::$B, α::Number, β::Number)
        return multiply!(c, strided(a), strided(b), α, β)
    end
end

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
