# Borrowing for one call of an optimiser's rule, a thousand times in a step. What only a handle that
# outlives the call would need, its finalizer and the ban on resizing, waits until the rule keeps one.

const BRIEF_RANKS = 0:5
const BRIEF_WRAPPERS = Any[Wrapper{T, N}() for T in (Float32, Float64), N in BRIEF_RANKS]

"A lease on `tensor`, or `nothing` unless it is an ordinary packed one of floats on the host."
function brief_lease(api::DLPack.DLPackExchangeAPI, tensor::PyPtr, scope::Scope)
    storage, start, nbytes = plain_storage(TORCH[], tensor)
    taken = nbytes == 0 ? DLPack.NO_EXPORT : DLPack.take_tensor(api, tensor)
    span = taken === DLPack.NO_EXPORT ? nothing : packed_span(first(DLPack.header(taken)))
    if span === nothing || first(span) < start || last(span) >= start + nbytes
        abandon(taken, storage)
        return nothing
    end
    return Lease(scope, taken, storage, span)
end

function packed_span(tensor::DLPack.DLTensor)
    tensor.device == DLPack.HOST && tensor.ndim in BRIEF_RANKS || return nothing
    tensor.dtype in (DLPack.dtype_of(Float32), DLPack.dtype_of(Float64)) || return nothing
    count = 1
    for i in tensor.ndim:-1:1
        n = DLPack.axis_length(tensor, i)
        n == 1 || DLPack.axis_stride(tensor, i, count) == count || return nothing
        count *= n
    end
    address, size = UInt(tensor.data) + tensor.byte_offset, UInt(tensor.dtype.bits ÷ 8)
    count > 0 && address % size == 0 || return nothing
    return UnitRange{UInt}(address, address + count * size - 1)
end

function brief_wrapper(lease::Lease)
    tensor, _ = DLPack.header(lease.tensor)
    return BRIEF_WRAPPERS[
        tensor.dtype === DLPack.dtype_of(Float32) ? 1 : 2,
        tensor.ndim + 1,
    ]
end

@inline function brief_handle(::Wrapper{T, N}, lease::Lease) where {T, N}
    tensor, _ = DLPack.header(lease.tensor)
    size = ntuple(i -> DLPack.axis_length(tensor, N + 1 - i), Val(N))
    return TensorHandle(unsafe_wrap(Array, Ptr{T}(lease.address), size), lease)
end

"Make `h` an ordinary handle, if it has left `scope` or has been lent on."
@inline function secure_if_kept(h::TensorHandle, scope)
    lease = h.lease
    return lease.live && (lease.scope !== scope || lease.holds > 1) ? secure(h) : nothing
end

@noinline function secure(@nospecialize(h::TensorHandle))
    finalizer(h.lease, buffer(h.data))
    CPython.Py_DecRef(call(helper(:exchange, :forbid_resizing), (h.lease.object,)))
    return nothing
end
