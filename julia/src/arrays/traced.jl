# A broadcast's function is called on numbers that record what is done to them. Every other number
# that it uses becomes an input of the kernel, so a new rate or step count compiles nothing.

"""
One of torch's elementwise functions, or a `:load` of an `Operand`, a `:scalar` or a `:cast`. The casts
`:promote` and `:assign` are those that `pybridge/_kernels/narrowing.py` may leave out.
"""
mutable struct Node
    const op::Symbol
    const type::DataType
    const a::Union{Nothing, Node} # the arguments
    const b::Union{Nothing, Node}
    const c::Union{Nothing, Node}
    const value::Any
    known::Union{Nothing, Node} # for a load, the value that its kernel already has
    mark::Any                   # of the program in which it is `line`
    line::Int
end

Node(op::Symbol, T::DataType, a::Node, b = nothing, c = nothing) = Node(
    op,
    T,
    a,
    b,
    c,
    nothing,
    nothing,
    nothing,
    0,
)

"A `:load` or a `:scalar`."
input(op::Symbol, T::DataType, @nospecialize(value)) = Node(
    op,
    T,
    nothing,
    nothing,
    nothing,
    value,
    nothing,
    nothing,
    0,
)

"An element. A complex one is a `Complex` of two, and a function never sees a `Traced{Bool}`."
struct Traced{T} <: Real
    node::Node

    Traced{T}(node::Node) where {T} = new{T}(node)
end

Base.show(io::IO, ::Traced{T}) where {T} = print(io, "an element of a TorchArray{$T}")

record(op::Symbol, T::Type, args::Traced...) = Traced{T}(Node(
    op,
    T,
    map(x -> x.node, args)...,
))

function element(node::Node)
    node.type === Float32 && return Traced{Float32}(node)
    T = real(node.type)
    T === node.type && return Traced{T}(node)
    return Complex(Traced{T}(Node(:real, T, node)), Traced{T}(Node(:imag, T, node)))
end

node_of(x::Traced) = x.node
node_of(z::Complex{Traced{T}}) where {T} = Node(:complex, Complex{T}, z.re.node, z.im.node)
node_of(x::Union{Rational, AbstractIrrational}) = node_of(Float64(x))

function node_of(x)
    x isa Number && is_tensor_eltype(typeof(x)) && return input(:scalar, typeof(x), x)
    throw(ArgumentError("its result is a $(typeof(x)), which a tensor cannot hold"))
end

"`node` as a `T`. Where Julia checks each value as it converts, so does the kernel."
function converted(node::Node, @nospecialize(T::DataType))
    S = node.type
    S === T && return node
    node.op === :scalar && return node_of(T(node.value))
    S <: Real || T <: Complex || throw(ArgumentError("not every $S is a $T"))
    safe = promote_type(S, T) === T && !(S <: Signed && T <: Unsigned) ||
        real(T) <: AbstractFloat
    return Node(safe ? :cast : :convert, T, node)
end

"As `converted`, for a conversion that the function did not ask for."
function promoted(node::Node, T::DataType)
    is_wider = node.type === Float32 && T === Float64 && node.op !== :scalar
    return is_wider ? Node(:promote, T, node) : converted(node, T)
end

"As `converted`, for a value that is stored in an array of `T`."
function assigned(node::Node, T::DataType)
    is_narrower = node.type === Float64 && T === Float32 && node.op !== :scalar
    return is_narrower ? Node(:assign, T, node) : converted(node, T)
end

# Mixed arithmetic goes through Base's promotion.

Base.convert(::Type{Traced{Float64}}, x::Traced{Float32}) = Traced{Float64}(promoted(
    x.node,
    Float64,
))

Traced{T}(x::Real) where {T} = Traced{T}(node_of(T(x)))
Traced{T}(x::Traced) where {T} = Traced{T}(converted(x.node, T))
Traced{T}(x::Traced{T}) where {T} = x

Base.promote_rule(::Type{Traced{T}}, ::Type{S}) where {T, S <: Real} = Traced{promote_type(
    T,
    S,
)}

function Base.promote_rule(::Type{Traced{T}}, ::Type{Traced{S}}) where {T, S}
    return Traced{promote_type(T, S)}
end

(::Type{T})(x::Traced) where {T <: IEEEFloat} = Traced{T}(x)
Base.convert(::Type{T}, x::Traced) where {T <: IEEEFloat} = Traced{T}(x)
Base.AbstractFloat(x::Traced{T}) where {T} = Traced{float(T)}(x)

for f in (:eps, :floatmin, :floatmax, :typemin, :typemax)
    @eval Base.$f(::Type{Traced{T}}) where {T} = $f(T)
end

# The table of operations, with torch's name where it differs.

const ARITHMETIC = (:+ => :add, :- => :sub, :* => :mul, :max => :maximum, :min => :minimum)
const OF_FLOATS = (
    :^ => :pow,
    :rem => :fmod,
    :mod => :remainder,
    :atan => :atan2,
    :hypot => :hypot,
)
const COMPARISONS = (:< => :lt, :<= => :le, :(==) => :eq)

for f in Symbol.(split(
        "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh " *
            "asinh acosh atanh",
    ))
    @eval Base.$f(x::Traced{T}) where {T} = record($(QuoteNode(f)), float(T), float(x))
end

for f in (:sqrt, :exp, :log)
    @eval function Base.$f(z::Complex{Traced{T}}) where {T <: AbstractFloat}
        return element(Node($(QuoteNode(f)), Complex{T}, node_of(z)))
    end
end

for (f, op) in ARITHMETIC
    @eval Base.$f(x::Traced{T}, y::Traced{T}) where {T} = record($(QuoteNode(op)), T, x, y)
end

for (f, op) in OF_FLOATS
    @eval function Base.$f(x::Traced{T}, y::Traced{T}) where {T <: AbstractFloat}
        return record($(QuoteNode(op)), T, x, y)
    end
end

for (mode, op) in (:Nearest => :round, :Down => :floor, :Up => :ceil, :ToZero => :trunc)
    @eval function Base.round(x::Traced{T}, ::RoundingMode{$(QuoteNode(mode))}) where {T}
        return T <: Integer ? x : record($(QuoteNode(op)), T, x)
    end
end

for (f, op) in COMPARISONS
    @eval function Base.$f(x::Traced{T}, y::Traced{T}) where {T}
        return branch(record($(QuoteNode(op)), Bool, x, y))
    end
end

# Julia compares with the integer itself, which the float's type may not hold.
for (f, _) in COMPARISONS
    @eval function Base.$f(x::Traced{T}, n::BitInteger) where {T <: IEEEFloat}
        return $f(x, T(n) == n ? T(n) : Float64(n))
    end
    @eval function Base.$f(n::BitInteger, x::Traced{T}) where {T <: IEEEFloat}
        return $f(T(n) == n ? T(n) : Float64(n), x)
    end
end

for f in (:isnan, :isfinite, :isinf, :signbit)
    @eval Base.$f(x::Traced) = branch(record($(QuoteNode(f)), Bool, float(x)))
end

Base.:/(x::Traced{T}, y::Traced{T}) where {T} = record(:div, float(T), float(x), float(y))
Base.:-(x::Traced{T}) where {T} = record(:neg, T, x)
Base.abs(x::Traced{T}) where {T} = record(:abs, T, x)
Base.fma(x::Traced{T}, y::Traced{T}, z::Traced{T}) where {T} = x * y + z
Base.cbrt(x::Traced) = oftype(float(x), copysign(abs(Float64(x))^(1 / 3), Float64(x)))
Base.:^(x::Traced{T}, n::Integer) where {T} = T <: Integer ?
    power_by_squaring(x, n) :
    x^T(n)
Base.literal_pow(::typeof(^), x::Traced, ::Val{2}) = x * x
Base.literal_pow(::typeof(^), x::Traced, ::Val{3}) = x * x * x

Base.isless(x::Traced{T}, y::Traced{T}) where {T} = x < y ||
    !isnan(x) && (isnan(y) || signbit(x) > signbit(y))
Base.isequal(x::Traced, y::Traced) = isnan(x) ?
    isnan(y) :
    x == y && signbit(x) == signbit(y)
Base.isunordered(x::Traced) = isnan(x)
Base.minmax(x::Traced{T}, y::Traced{T}) where {T} = (min(x, y), max(x, y))
Base.exp10(x::Traced) = 10^float(x)
Base.deg2rad(x::Traced{T}) where {T} = x * deg2rad(one(T))
Base.rad2deg(x::Traced{T}) where {T} = x * rad2deg(one(T))
rtoldefault(::Type{Traced{T}}) where {T} = rtoldefault(T)

# torch's sign of NaN is 0, and Julia's `false` times NaN is too.
Base.sign(x::Traced{T}) where {T} = T <: Integer || abs(x) > 0 ? record(:sign, T, x) : x
Base.:*(keep::Bool, x::Traced) = keep ? x : copysign(zero(x), x)
Base.:*(x::Traced, keep::Bool) = keep * x
