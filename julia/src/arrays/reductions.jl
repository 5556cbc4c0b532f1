# Reductions of `TorchArray`s.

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
    reading = Reading(size(bc), bc)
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
    total = cross(; landing = true, quiet = collects_for_itself()) do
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
    is_array = is_copy(bc) && only(bc.args) isa TorchArray
    like = refuse_if_split(longest_in(bc), "reduce along some axes of")
    size = map(length, reduced_indices(axes(bc), dims))
    result = is_array || name != "sum" ? nothing : summed(bc, like, size)
    if result === nothing
        values = is_array ? like : copy(bc)
        result = similar(values, first(reduction_types(op, eltype(values))), size)
        along = Any[ndims(values) - axis for axis in 1:ndims(values) if axis in dims]
        ask_torch(:reduce_into, result, Operand(values), name, along)
        is_array || release!(values)
    end
    return init === nothing ? result : broadcast!(op, result, init, result)
end

"The sums, with no array of the terms; or `nothing`, unless those are floats from a whole array."
function summed(@nospecialize(bc::Broadcasted), like::TorchArray, size::Dims)
    reading = Reading(Base.size(bc), like)
    node = as_node(element_of(bc, reading))
    node.type in (Float32, Float64) && prod(reading.size) > 0 || return nothing
    check_places(place_of(like), reading)
    is_whole(a) = all((a.strides .!= 0) .| (a.size .== 1))
    any(is_whole, program_giving(node).operands) || return nothing
    result = fill!(similar(like, node.type, size), false)
    program = Program()
    total = Node(
        :add_up,
        node.type,
        input(:load, node.type, stretched(Operand(result), reading.size)),
        node,
    )
    write_line!(program, :store, Nothing, 0, line!(program, total))
    cross(; own = true, quiet = collects_for_itself()) do
        ask(:sum_kernel, text_of(program), program.scalars, loop_of(program))
    end
    return result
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

"As `sum!`, `maximum!` and `mean!` ask for it."
function mapreducedim!(f, op, result::TorchArray, a::TorchArray)
    dims = Tuple(axis for axis in 1:ndims(a) if size(result, axis) == 1)
    return result .= op.(result, reshape(mapreduce(f, op, a; dims), size(result)))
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

function inner_product(a::TorchArray, b::TorchArray)
    length(a) == length(b) ||
        throw(DimensionMismatch("the lengths differ: $(length(a)) and $(length(b))"))
    return sum(Broadcast.broadcasted(LinearAlgebra.dot, a, reshape(b, size(a))))
end

LinearAlgebra.dot(a::TorchArray, b::TorchArray) = inner_product(a, b)

LinearAlgebra.dot(a::TorchArray, b::Array) = inner_product(a, beside(a, b))
LinearAlgebra.dot(a::Array, b::TorchArray) = inner_product(beside(b, a), b)

for T in (Float32, Float64)
    local Flat, Long = TorchArray{T, 1}, ReshapedArray{T, 1, <:TorchArray{T}}
    for (A, B) in ((Long, Long), (Flat, Long), (Long, Flat))
        @eval LinearAlgebra.dot(a::$A, b::$B) = inner_product(strided(a), strided(b))
    end
end

LinearAlgebra.norm(
    a::Union{Reshaped, Picked, Structured},
    p::Real = 2,
) = LinearAlgebra.norm(strided(a), p)
LinearAlgebra.norm(a::AdjOrTrans{<:Any, <:TorchArray}, p::Real = 2) = LinearAlgebra.norm(
    parent(a),
    p,
)
LinearAlgebra.normalize(a::TorchArray, p::Real = 2) = a ./ LinearAlgebra.norm(a, p)
LinearAlgebra.normalize!(a::TorchArray, p::Real = 2) = a ./= LinearAlgebra.norm(a, p)

function LinearAlgebra.norm(a::TorchArray{T}, p::Real = 2) where {T}
    R = float(real(T))
    isempty(a) && return zero(R)
    p == 0 && return R(count(!iszero, a))
    isinf(p) && return R(p > 0 ? maximum(abs, a) : minimum(abs, a))
    W = promote_type(R, Float32)
    powers(scale) = sum(x -> p == 2 ? abs2(x / scale) : abs(x / scale)^W(p), a)
    scale, total = one(W), p == 2 && T === W ? sum(abs2, a) : powers(one(W))
    if !(floatmin(W) / eps(W) < total < Inf)
        scale = W(LinearAlgebra.norm(a, copysign(Inf, p)))
        0 < scale < Inf || return R(scale)
        total = powers(scale)
    end
    return R(scale * total^inv(W(p)))
end
