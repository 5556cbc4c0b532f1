# Both handles wrap an `Array` over the borrowed memory and check their lease at each access.
# LLVM hoists that check out of loops; with a raw pointer in place of the `Array` it cannot.

"""
    PyBridge.TensorHandle{T,N} <: DenseArray{T,N}

A packed, writable tensor, from [`borrow`](@ref). `Array(h)` copies it.
"""
struct TensorHandle{T, N} <: DenseArray{T, N}
    data::Array{T, N}
    lease::Lease
end

"""
    PyBridge.StridedHandle{T,N} <: AbstractArray{T,N}

A tensor from [`borrow`](@ref) that is not packed, or not writable. `Array(h)` copies it.

Read-only data comes as this type even when it is packed: BLAS and much of Base write through
the pointer of any `DenseArray`, where no check could stop them.
"""
struct StridedHandle{T, N} <: AbstractArray{T, N}
    data::Vector{T} # from the lowest address to the highest
    lease::Lease
    origin::Int # the index in `data` of the first element
    size::Dims{N}
    strides::Dims{N}
    writable::Bool
end

const Handle{T, N} = Union{TensorHandle{T, N}, StridedHandle{T, N}}

"The object that every alias of `array` keeps alive."
buffer(array::Array) = @static VERSION >= v"1.11" ? array.ref.mem : array

function wrap_memory(lease::Lease, address::UInt, ::Type{T}, size::Dims) where {T}
    data = if any(iszero, size)
        # Empty arrays share one immortal buffer, on which a finalizer would never run.
        reshape(resize!(Vector{T}(undef, 1), 0), size)
    else
        unsafe_wrap(Array, Ptr{T}(address), size)
    end
    # On anything but the buffer, this would fire under a reshape or in mid-broadcast.
    finalizer(lease, buffer(data))
    return data
end

"Makes handles. Calling one of these costs far less than dispatching on `T` and `Val(N)`."
struct Wrapper{T, N} end

const WRAPPERS = Dict{Tuple{DLPack.DLDataType, Int}, Any}()

function wrapper_for(dtype::DLPack.DLDataType, rank::Integer)
    return get!(
        () -> Wrapper{DLPack.element_type(dtype), Int(rank)}(),
        WRAPPERS,
        (dtype, rank),
    )
end

function (::Wrapper{T, N})(lease::Lease, layout::Layout) where {T, N}
    size = ntuple(i -> layout.size[i], Val(N))
    if layout.writable && DLPack.ispacked(layout)
        return TensorHandle(wrap_memory(lease, layout.address, T, size), lease)
    end
    strides = ntuple(i -> layout.strides[i], Val(N))
    offsets = DLPack.extent(size, strides)
    data = wrap_memory(lease, first(layout.span), T, (length(offsets),))
    return StridedHandle(data, lease, 1 - first(offsets), size, strides, layout.writable)
end

@inline live_data(h::Handle) = (check_live(h.lease); h.data)
@inline writable_data(h::TensorHandle) = (check_writable(h.lease); h.data)

release!(h::Handle) = end_lease!(h.lease)

"""
Before a write to a whole array. If it is an optimiser's step, the Objective first takes in what torch
has done to the model since the gradient was computed.
"""
@inline announce_write(lease::Lease) = lease.watched ? tell_objective(lease) : nothing

@noinline function tell_objective(lease::Lease)
    lease.live && can_enter() || return nothing
    return guarded(() -> consume(Returns(nothing), call(:before_write, guard_flags(lease))))
end

Base.elsize(::Type{<:TensorHandle{T}}) where {T} = sizeof(T)
Base.elsize(::Type{<:StridedHandle{T}}) where {T} = sizeof(T)

# TensorHandle

Base.size(h::TensorHandle) = size(h.data)
Base.length(h::TensorHandle) = length(h.data)
Base.IndexStyle(::Type{<:TensorHandle}) = IndexLinear()

@inline function Base.getindex(h::TensorHandle, i::Int)
    @boundscheck checkbounds(h, i)
    return @inbounds live_data(h)[i]
end

@inline function Base.setindex!(h::TensorHandle, value, i::Int)
    @boundscheck checkbounds(h, i)
    @inbounds writable_data(h)[i] = value
    return h
end

function Base.unsafe_convert(::Type{Ptr{T}}, h::TensorHandle{T}) where {T}
    check_exposable(h.lease)
    announce_write(h.lease)
    return pointer(h.data)
end

Base.copy(h::TensorHandle) = copy(live_data(h))
Base.sum(h::TensorHandle; options...) = sum(live_data(h); options...)

function Base.reshape(h::TensorHandle, size::Dims)
    return TensorHandle(reshape(live_data(h), size), h.lease)
end

"The elements of `h` in `range`, as a handle of `size` on the same lease."
function part_of(h::TensorHandle{T}, range::UnitRange{Int}, size::Dims) where {T}
    whole = live_data(h)
    isempty(range) && return TensorHandle(Array{T}(undef, size), h.lease)
    data = unsafe_wrap(Array, pointer(whole, first(range)), size)
    finalizer(Returns(whole), buffer(data)) # which keeps `whole`, and so the lease, alive
    return TensorHandle(data, h.lease)
end

# StridedHandle

Base.size(h::StridedHandle) = h.size
Base.strides(h::StridedHandle) = h.strides

@inline function data_index(h::StridedHandle{T, N}, index::Dims{N}) where {T, N}
    return +(h.origin, map((i, stride) -> (i - 1) * stride, index, h.strides)...)
end

@inline function writable_data(h::StridedHandle)
    check_writable(h.lease)
    return h.writable ? h.data : throw_read_only()
end

@noinline function throw_read_only()
    throw(ReadOnlyError(
        "this handle is read-only, because its memory is write-protected, or is a copy of " *
            "a lazy or a misaligned tensor. Write to `Array(h)`, or borrow `t.clone()`; " *
            "for a parameter, first run `p.data = p.data.clone()`.",
    ))
end

@inline function Base.getindex(h::StridedHandle{T, N}, index::Vararg{Int, N}) where {T, N}
    @boundscheck checkbounds(h, index...)
    return @inbounds live_data(h)[data_index(h, index)]
end

@inline function Base.setindex!(
    h::StridedHandle{T, N},
    value,
    index::Vararg{Int, N},
) where {T, N}
    @boundscheck checkbounds(h, index...)
    @inbounds writable_data(h)[data_index(h, index)] = value
    return h
end

function Base.unsafe_convert(::Type{Ptr{T}}, h::StridedHandle{T}) where {T}
    check_exposable(h.lease)
    return h.writable ? pointer(h.data, h.origin) : throw_read_only()
end

# Packing costs O(n²), and lets BLAS do the O(n³).
Base.:*(A::StridedHandle{T, 2}, B::StridedHandle{T, 2}) where {T <: BlasFloat} = Array(A) *
    Array(B)
Base.:*(A::StridedHandle{T, 2}, B::DenseMatrix{T}) where {T <: BlasFloat} = Array(A) * B
Base.:*(A::DenseMatrix{T}, B::StridedHandle{T, 2}) where {T <: BlasFloat} = A * Array(B)

# Copies. Their memory is Julia's, and their type is the original's, as a field may require.

owning(::Type{TensorHandle{T, N}}, data::Array{T, N}) where {T, N} = TensorHandle(
    data,
    Lease(),
)

function owning(::Type{StridedHandle{T, N}}, data::Array{T, N}) where {T, N}
    return StridedHandle(vec(data), Lease(), 1, size(data), strides(data), true)
end

Base.unaliascopy(h::Handle) = owning(typeof(h), Array(h))

function Base.deepcopy_internal(h::Handle, copies::IdDict)
    return get!(() -> owning(typeof(h), Array(h)), copies, h)::typeof(h)
end

# What is written is the handle's type and then an `Array`. Stored files depend on that.
function Serialization.serialize(s::AbstractSerializer, h::Handle)
    data = Array(h)
    Serialization.serialize_type(s, typeof(h))
    return Serialization.serialize(s, data)
end

for H in (:TensorHandle, :StridedHandle)
    @eval function Serialization.deserialize(
        s::AbstractSerializer,
        ::Type{$H{T, N}},
    ) where {T, N}
        return owning($H{T, N}, Serialization.deserialize(s))
    end
end

# Display

function Base.showarg(io::IO, h::Handle, toplevel::Bool)
    print(io, toplevel ? "" : "::", typeof(h))
    toplevel && !h.lease.live && print(io, " (released)")
    return nothing
end

function Base.dump(io::IOContext, h::Handle, depth::Int, indent)
    summary(io, h)
    h.lease.live && (print(io, " of "); dump(io, Array(h), depth, indent))
    return nothing
end

function Base.show(io::IO, h::Handle)
    h.lease.live || return summary(io, h)
    return invoke(show, Tuple{IO, AbstractArray}, io, h)
end

function Base.show(io::IO, mime::MIME"text/plain", h::Handle)
    h.lease.live || return summary(io, h)
    return invoke(show, Tuple{IO, MIME"text/plain", AbstractArray}, io, mime, h)
end
