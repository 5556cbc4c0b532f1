# Traced integers, and the bits of any element. `pybridge/_kernels/integers.py` has torch's side.

const TracedInteger = Traced{<:BitInteger}

# Conversions

for (f, mode) in (
        :round => RoundNearest,
        :trunc => RoundToZero,
        :floor => RoundDown,
        :ceil => RoundUp,
    )
    @eval Base.$f(::Type{T}, x::Traced) where {T <: BitInteger} = round(T, x, $mode)
end

function Base.round(::Type{T}, x::Traced, mode::RoundingMode) where {T <: BitInteger}
    return Traced{T}(round(x, mode))
end

Base.round(x::Traced, ::RoundingMode{:NearestTiesAway}) = copysign(
    round(abs(x), RoundNearestTiesUp),
    x,
)
Base.round(x::Traced, ::RoundingMode{:NearestTiesUp}) = 2(x - floor(x)) >= 1 ?
    ceil(x) :
    copysign(floor(x), x)

Base.Integer(x::Traced) = x isa TracedInteger ? x : Traced{Int}(x)
Base.unsafe_trunc(::Type{T}, x::Traced) where {T <: BitInteger} = record(:cast, T, x)
Base.rem(x::TracedInteger, ::Type{T}) where {T <: BitInteger} = record(:cast, T, x)
Base.signed(x::Traced{T}) where {T <: BitInteger} = x % signed(T)
Base.unsigned(x::Traced{T}) where {T <: BitInteger} = x % unsigned(T)

function Base.reinterpret(::Type{T}, x::Traced{S}) where {T <: Real, S}
    isabstracttype(T) &&
        return (T === Signed ? signed : unsigned)(reinterpret(bits_type(S), x))
    sizeof(T) == sizeof(S) && is_tensor_eltype(T) && T !== Bool ||
        throw(ArgumentError("the bits of a $S are no $T"))
    return record(:reinterpret, T, x)
end

"The gap to the neighbour that differs in the last bit, which has the same exponent."
function Base.eps(x::Traced{T}) where {T <: IEEEFloat}
    return abs(x - reinterpret(T, xor(reinterpret(bits_type(T), x), true)))
end

bits_type(T::Type) = (UInt8, UInt16, UInt32, UInt64)[trailing_zeros(sizeof(T)) + 1]

# Integers of two types meet in their common one, into which each wraps around.

const ON_BITS = (:& => :bitwise_and, :| => :bitwise_or, :xor => :bitwise_xor)

with_one_traced(T::Type) = (TracedInteger, TracedInteger),
    (TracedInteger, T),
    (T, TracedInteger)

wrapped(::Type{T}, x::Traced) where {T} = x isa Traced{T} ? x : x % T
wrapped(::Type{T}, x::Integer) where {T} = Traced{T}(x % T)

for (f, op) in (ON_BITS..., :+ => :add, :- => :sub, :* => :mul)
    for (A, B) in with_one_traced(f === :* ? BitInteger : Union{BitInteger, Bool})
        @eval function Base.$f(x::$A, y::$B)
            T = promote_type(plain_typeof(x), plain_typeof(y))
            return record($(QuoteNode(op)), T, wrapped(T, x), wrapped(T, y))
        end
    end
    op in (:add, :sub, :mul) &&
        @eval function Base.$f(x::Traced{T}, y::Traced{T}) where {T <: BitInteger}
            return record($(QuoteNode(op)), T, x, y)
        end
end

Base.:~(x::Traced{T}) where {T <: BitInteger} = record(:bitwise_not, T, x)

for (A, B) in with_one_traced(BitInteger)
    @eval begin
        Base.:<<(x::$A, n::$B) = shifted(x, -bounded(n), plain_typeof(x) <: Signed)
        Base.:>>(x::$A, n::$B) = shifted(x, bounded(n), plain_typeof(x) <: Signed)
        Base.:>>>(x::$A, n::$B) = shifted(x, bounded(n), false)
        Base.div(x::$A, y::$B) = divided(div, x, y)
        Base.fld(x::$A, y::$B) = divided(fld, x, y)
        Base.cld(x::$A, y::$B) = divided(cld, x, y)
        Base.rem(x::$A, y::$B) = divided(rem, x, y)
        Base.mod(x::$A, y::$B) = divided(mod, x, y)
    end
end

"A count of bits, as an `Int`. Any that is larger shifts all of them out too."
bounded(n) = (plain_typeof(n) <: Signed ? clamp(n, Int8(-64), Int8(64)) : min(n, 0x40)) %
    Int

"To the right, or to the left if `n` is negative."
function shifted(x, n, keeps_sign::Bool)
    T = plain_typeof(x)
    op = n < 0 ? :shift_left : keeps_sign ? :shift_right : :shift_in_zeros
    return record(op, T, Traced{T}(x), Traced{Int}(abs(n)))
end

"Julia's `f` of two integers, by way of their quotient as `Int64`s."
function divided(f, x, y)
    A, B = plain_typeof(x), plain_typeof(y)
    a, b = Traced{Int64}(x), Traced{Int64}(y)
    quotient = record(:quotient, Int64, a, b)
    rest = a - quotient * b
    if f in (fld, mod) && sign(rest) * sign(b) < 0
        quotient, rest = quotient - 1, rest + b
    elseif f === cld && sign(rest) * sign(b) > 0
        quotient += 1
    end
    return Traced{typeof(f(one(A), one(B)))}(f in (rem, mod) ? rest : quotient)
end

Base.isodd(x::Traced) = x isa TracedInteger ? x & true == 1 : abs(rem(x, 2)) == 1
Base.iseven(x::Traced) = x isa TracedInteger ? !isodd(x) : rem(x, 2) == 0

# Base's methods of these for any `Real` would call themselves without end.
for f in (:ispow2, :gcd, :lcm)
    @eval Base.$f(::Traced) = throw(ArgumentError($("a kernel lacks `$f`")))
end
