"Shares device memory between torch and CUDA.jl. This has not run: see docs/devices.md."
module PyBridgeCUDAExt

using CUDA: CUDA, CuArray, CuPtr
using PyBridge: PyBridge, DLPack, ExchangeError, Layout, Object

const Runtime = parentmodule(CuArray) # CUDA itself, or CUDACore from version 6
const GPUArrays = Runtime.GPUArrays

struct CUDABackend <: PyBridge.Backend end

PyBridge.device_kind(::CUDABackend) = ("cuda", DLPack.CUDA)

# Streams

"Call a function of `pybridge/_exchange/streams.py` on one of Julia's streams, from inside the gate."
function order(name::Symbol, device::Integer, stream, args...)
    result = PyBridge.call(name, device, UInt(stream.handle), args...)
    return PyBridge.consume(PyBridge.as_result, result)
end

current_device() = CUDA.deviceid(CUDA.device())
PyBridge.current_device(::CUDABackend) = current_device()

PyBridge.julia_waits(::CUDABackend) = PyBridge.release!(order(
    :julia_waits,
    current_device(),
    CUDA.stream(),
))
PyBridge.python_waits(::CUDABackend) = PyBridge.release!(order(
    :torch_waits,
    current_device(),
    CUDA.stream(),
))

function check_current(device::Integer)
    device == current_device() && return nothing
    throw(ExchangeError(
        "the array is on CUDA device $device, and this task uses device $(current_device()). " *
            "Call `CUDA.device!($device)` first.",
    ))
end

# CUDA.jl keeps the stream that last used an allocation in its `Managed`, and synchronises when
# another takes over. So that stream is the only one to order against.

struct Borrowed{R, M} <: PyBridge.DeviceHold
    reference::R
    managed::M
    device::Int32
    torch_stream::Object # the one that was current at the borrow
end

struct Lent{A, M} <: PyBridge.DeviceHold
    array::A # an alias of its own, so that `unsafe_free!` of the user's array frees nothing
    managed::M
    device::Int32
    torch_stream::Object # the one that was current at the loan
end

PyBridge.free_reference(hold::Borrowed) = GPUArrays.unsafe_free!(hold.reference)
PyBridge.free_reference(hold::Lent) = GPUArrays.unsafe_free!(hold.array)

function PyBridge.before_reuse(hold::Borrowed)
    PyBridge.release!(order(
        :torch_waits,
        hold.device,
        hold.managed.stream,
        hold.torch_stream,
    ))
    return PyBridge.release!(hold.torch_stream)
end

function PyBridge.before_reuse(hold::Lent)
    PyBridge.release!(order(
        :julia_waits,
        hold.device,
        hold.managed.stream,
        hold.torch_stream,
    ))
    return PyBridge.release!(hold.torch_stream)
end

# Borrowing

"The order of the axes in which `layout` is packed."
function packed_order(layout::Layout)
    DLPack.ispacked(layout) && return collect(eachindex(layout.size))
    axes = sortperm(layout.strides)
    (; eltype, dtype, address, writable, device) = layout
    sorted = Layout(
        eltype,
        dtype,
        address,
        layout.size[axes],
        layout.strides[axes],
        writable,
        device,
    )
    DLPack.ispacked(sorted) && return axes
    throw(ExchangeError(
        "this CUDA tensor has gaps or overlaps, which a CuArray cannot have. " *
            "Borrow the tensor that it is a view of, or `t.contiguous()`.",
    ))
end

function PyBridge.device_array(::CUDABackend, layout::Layout, last_alias)
    layout.writable ||
        throw(ExchangeError(
            "a CuArray cannot be read-only, as a lazily conjugated tensor must be. Borrow `t.clone()`.",
        ))
    device = layout.device.id
    check_current(device)
    axes = packed_order(layout)
    context = CUDA.context()
    address = CuPtr{Cvoid}(layout.address)
    memory = Runtime.DeviceMemory(
        CUDA.device(),
        context,
        address,
        DLPack.nbytes(layout),
        false,
    )
    managed = Runtime.Managed(memory)
    # Last of what can fail, because from here on the array owes the call of `last_alias`.
    torch_stream = PyBridge.keep(order(:julia_waits, device, managed.stream))
    reference = GPUArrays.DataRef(last_alias, managed)
    packed = CuArray{layout.eltype, length(axes)}(reference, Tuple(layout.size[axes]))
    array = issorted(axes) ? packed : PermutedDimsArray(packed, invperm(axes))
    return array, Borrowed(reference, managed, device, torch_stream)
end

# Lending

PyBridge.memory_root(A::CuArray{T, N, Runtime.DeviceMemory}) where {T, N} = A

function PyBridge.device_of(A::CuArray)
    return DLPack.Device(
        DLPack.CUDA,
        isempty(A) ? current_device() : CUDA.deviceid(CUDA.device(A)),
    )
end

function PyBridge.first_address(A::Union{CuArray{T}, PyBridge.ViewOf{CuArray{T}}}) where {T}
    return UInt(Base.unsafe_convert(CuPtr{T}, A))
end

function PyBridge.anchor(A::CuArray{T}) where {T}
    device = PyBridge.device_of(A).id
    check_current(device)
    managed = A.data[]
    torch_stream = PyBridge.keep(order(:torch_waits, device, managed.stream))
    return Lent(GPUArrays.derive(T, A, size(A), 0), managed, device, torch_stream)
end

# Each allocator's failure trims the other's cache.

function PyBridge.empty_pool(::CUDABackend)
    Runtime.task_local_state() === nothing || trim_pool()
    return nothing
end

function empty_torch_cache()
    PyBridge.can_enter() && !PyBridge.in_finalizer() || return nothing
    return PyBridge.guarded(() -> (PyBridge.climb("queues"); PyBridge.ask(:empty_cache)))
end

if isdefined(Runtime, :register_reclaimable!)
    # from version 6.2
    struct TorchCache <: Runtime.Reclaimable end
    Runtime.purge!(::TorchCache) = empty_torch_cache()
    hook_into_allocator() = Runtime.register_reclaimable!(TorchCache())
    # The default level would also drop the task's random generators, and so their seeds.
    trim_pool() = CUDA.reclaim(Runtime.RECLAIM_GC)
else
    trim_pool() = CUDA.reclaim()
    hook_into_allocator() = push!(Runtime.reclaim_hooks, empty_torch_cache)
end

function __init__()
    CUDA.functional() || return nothing
    PyBridge.BACKEND[] = CUDABackend()
    hook_into_allocator()
    return nothing
end

end
