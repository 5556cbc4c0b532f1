# Both handles wrap an `Array` over the borrowed memory and check their lease at each access.
# LLVM hoists that check out of loops; with a raw pointer in place of the `Array` it cannot.

"""
    PyBridge.TensorHandle{T,N} <: DenseArray{T,N}

A Julia array on the memory of a tensor that is writable and *packed*, which is to say contiguous.
[`borrow`](@ref) makes one, and `Array(h)` copies it.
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

"""
A handle on an `Objective`'s vector that is a copy of the model's. Whatever asks for its size, as even a
bounds check does, first brings it up to date. That is too slow for a `TensorHandle`'s checked loops.
"""
struct CopyHandle{T, N} <: DenseArray{T, N}
    data::Array{T, N}
    lease::Lease
    thread::Int # that borrowed it
end

const PackedHandle{T, N} = Union{TensorHandle{T, N}, CopyHandle{T, N}}
const Handle{T, N} = Union{PackedHandle{T, N}, StridedHandle{T, N}}
const ViewOf{P} = SubArray{<:Any, <:Any, <:P}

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
@inline current_data(h::Handle) = (catch_up(h.lease); live_data(h))
@inline writable_data(h::PackedHandle) = (note_write(h.lease); h.data)

release!(h::Handle) = end_lease!(h.lease)

Base.elsize(::Type{<:Handle{T}}) where {T} = sizeof(T)

# TensorHandle and CopyHandle

Base.size(h::TensorHandle) = size(h.data)
Base.IndexStyle(::Type{<:PackedHandle}) = IndexLinear()

# A loop's start is a place to catch up, and each access inside it must not be.
Base.length(h::TensorHandle) = (catch_up(h.lease); length(h.data))
Base.eachindex(h::TensorHandle{<:Any, 1}) = Base.OneTo(length(h))
Base.eachindex(::IndexLinear, h::TensorHandle{<:Any, 1}) = eachindex(h)
Base.checkbounds(::Type{Bool}, h::TensorHandle, i::Int) = checkbounds(Bool, h.data, i)

function Base.size(h::CopyHandle)
    # Another thread may still be writing when Python runs, and its writes have been reported.
    Threads.threadid() == h.thread || h.lease.escaped || (h.lease.escaped = true)
    catch_up(h.lease)
    return size(h.data)
end

Base.axes(part::ViewOf{CopyHandle}) = (size(parent(part)); @invoke axes(part::SubArray))

@inline function Base.getindex(h::PackedHandle, i::Int)
    @boundscheck checkbounds(h, i)
    return @inbounds live_data(h)[i]
end

@inline function Base.setindex!(h::PackedHandle, value, i::Int)
    @boundscheck checkbounds(h, i)
    @inbounds writable_data(h)[i] = value
    return h
end

function Base.unsafe_convert(::Type{Ptr{T}}, h::PackedHandle{T}) where {T}
    note_pointer(h.lease)
    return pointer(h.data)
end

Base.copy(h::PackedHandle) = copy(current_data(h))
Base.sum(h::PackedHandle; options...) = sum(current_data(h); options...)
Base.Array{T, N}(h::PackedHandle{<:Any, N}) where {T, N} = Array{T, N}(current_data(h))
Base.reshape(h::PackedHandle, size::Dims) = like(h, reshape(live_data(h), size))

like(h::TensorHandle, data::Array) = TensorHandle(data, h.lease)
like(h::CopyHandle, data::Array) = CopyHandle(data, h.lease, h.thread)

"The elements of `h` in `range`, as a handle of `size` on the same lease."
function part_of(h::PackedHandle{T}, range::UnitRange{Int}, size::Dims) where {T}
    whole = live_data(h)
    isempty(range) && return like(h, Array{T}(undef, size))
    data = unsafe_wrap(Array, pointer(whole, first(range)), size)
    finalizer(Returns(whole), buffer(data)) # which keeps `whole`, and so the lease, alive
    return like(h, data)
end

# StridedHandle

Base.size(h::StridedHandle) = h.size
Base.strides(h::StridedHandle) = h.strides

@inline function data_index(h::StridedHandle{T, N}, index::Dims{N}) where {T, N}
    return +(h.origin, map((i, stride) -> (i - 1) * stride, index, h.strides)...)
end

@inline function writable_data(h::StridedHandle)
    h.writable || (check_live(h.lease); throw_read_only())
    note_write(h.lease)
    return h.data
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
    note_pointer(h.lease)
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

function owning(::Type{CopyHandle{T, N}}, data::Array{T, N}) where {T, N}
    return CopyHandle(data, Lease(), 0)
end

function owning(::Type{StridedHandle{T, N}}, data::Array{T, N}) where {T, N}
    return StridedHandle(vec(data), Lease(), 1, size(data), strides(data), true)
end

unaliascopy(h::Handle) = owning(typeof(h), Array(h))

function Base.deepcopy_internal(h::Handle, copies::IdDict)
    return get!(() -> owning(typeof(h), Array(h)), copies, h)::typeof(h)
end

# What is written is the handle's type and then an `Array`. Stored files depend on that.
function Serialization.serialize(s::AbstractSerializer, h::Handle)
    data = Array(h)
    serialize_type(s, typeof(h))
    return Serialization.serialize(s, data)
end

for H in (:TensorHandle, :CopyHandle, :StridedHandle)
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
