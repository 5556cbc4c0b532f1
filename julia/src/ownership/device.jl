# Device memory is only ever wrapped in a GPU package's own array, never in a handle, so a device's
# address is never read as the host's. This is what such a package's extension provides.

"""
A GPU package. It has methods for:

- `device_kind(backend)`: torch's name for its devices, and their DLPack type.
- `current_device(backend)`: the index of the one whose memory this task can use.
- `device_array(backend, layout, last_alias)`: its array on borrowed memory, and a `DeviceHold`. It
  calls `last_alias()` once, when no array uses that memory any more.
- `julia_waits(backend)`, `python_waits(backend)`: order one side's stream after the other's.
- `empty_pool(backend)`: give cached memory back to the driver, and start no device.

To be lent, its arrays have methods for `memory_root`, `device_of`, `first_address` and `anchor`,
which gives a `DeviceHold`.
"""
abstract type Backend end

"""
One counted reference to device memory, borrowed or lent. It has methods for:

- `free_reference(hold)`: drop that reference.
- `before_reuse(hold)`: order the owner's stream after the borrower's last use.
"""
abstract type DeviceHold end

for name in (
        :device_kind,
        :current_device,
        :device_array,
        :julia_waits,
        :python_waits,
        :empty_pool,
    )
    @eval function $name end
end

function free_reference end
function before_reuse end

const BACKEND = Ref{Union{Nothing, Backend}}(nothing)
const DEVICE_HOLDS = Ref(0)

device_of(@nospecialize(root)) = DLPack.HOST

"torch's name for the devices whose memory Julia can use, or `nothing`."
shared_device() = BACKEND[] === nothing ? nothing : first(device_kind(BACKEND[]))::String

shares_device(name::String, index::Int) = shared_device() == name &&
    current_device(BACKEND[]) == index

function check_device(device::DLPack.Device, from_torch::Bool)
    device == DLPack.HOST && return nothing
    known = BACKEND[] !== nothing && last(device_kind(BACKEND[])) == device.type
    known && (from_torch || !needs_torch(BACKEND[])) && return nothing
    cure = known ?
        "Pass `torch.from_dlpack(x)`, whose stream is known." :
        "Copy it to the host first."
    throw(ExchangeError(
        "the tensor is on a device ($(DLPack.name(device))), and cannot be borrowed there. $cure",
    ))
end

"Whether `backend` can order its work only against torch's."
needs_torch(::Backend) = true

begin_device_hold!(hold::DeviceHold) = (DEVICE_HOLDS[] += 1; hold)
end_device_hold!(hold::DeviceHold) = (DEVICE_HOLDS[] -= 1; before_reuse(hold); nothing)

"Call `julia_waits` or `python_waits`, if any device memory is shared, and say whether."
@inline fence(waits) = DEVICE_HOLDS[] != 0 && (waits(BACKEND[]); true)
