# fatou-ignore-file discouraged-function: this file owns a C ABI

"The DLPack 1.3 C ABI: reading a producer's tensor, and writing one for a consumer."
module DLPack

using Base.Checked: checked_add, checked_mul, mul_with_overflow
using ..CPython: CPython, NULL, PyPtr
using ..PyBridge: ExchangeError, datatype_alignment
using ..Runtime: @outside

const MAJOR_VERSION = 1
const MINOR_VERSION = 3
const MAX_RANK = 64

const READ_ONLY = UInt64(1)
const IS_COPIED = UInt64(2)

const CPU = 1
const CUDA = 2
const HOST_DEVICES = (CPU, 3, 11) # with memory pinned by CUDA and by ROCm
const DEVICE_NAMES = Dict(2 => "CUDA", 8 => "Metal", 10 => "ROCm", 13 => "CUDA managed")

struct Device
    type::Int32
    id::Int32
end

const HOST = Device(CPU, 0)

name(device::Device) = get(DEVICE_NAMES, device.type, "DLPack type $(device.type)")

struct DLDataType
    code::UInt8
    bits::UInt8
    lanes::UInt16
end

struct DLTensor
    data::Ptr{Cvoid}
    device::Device
    ndim::Int32
    dtype::DLDataType
    shape::Ptr{Int64}
    strides::Ptr{Int64}
    byte_offset::UInt64
end

struct DLManagedTensor
    tensor::DLTensor
    context::Ptr{Cvoid}
    deleter::Ptr{Cvoid}
end

struct DLManagedTensorVersioned
    major::UInt32
    minor::UInt32
    context::Ptr{Cvoid}
    deleter::Ptr{Cvoid}
    flags::UInt64
    tensor::DLTensor
end

struct DLPackExchangeAPI
    major::UInt32
    minor::UInt32
    previous::Ptr{Cvoid}
    allocate::Ptr{Cvoid}
    from_python::Ptr{Cvoid}
    to_python::Ptr{Cvoid}
end

# Element types

const ELTYPES = Dict{DLDataType, DataType}()
const FAMILIES = ("int", "uint", "float", "opaque", "bfloat", "complex", "bool")
const COMPLEX = 5 # its place in `FAMILIES`, from 0

DLDataType(T::DataType, family::String) = DLDataType(
    findfirst(==(family), FAMILIES) - 1,
    8 * sizeof(T),
    1,
)

"The inverse of `ELTYPES`, or `nothing`."
dtype_of(::Type) = nothing

for (family, types) in (
        "bool" => (Bool,),
        "int" => (Int8, Int16, Int32, Int64),
        "uint" => (UInt8, UInt16, UInt32, UInt64),
        "float" => (Float16, Float32, Float64),
        "complex" => (ComplexF16, ComplexF32, ComplexF64),
    )
    for T in types
        dtype = DLDataType(T, family)
        ELTYPES[dtype] = T
        @eval dtype_of(::Type{$T}) = $dtype
    end
end

"The name that torch and NumPy give to `dtype`."
function name(dtype::DLDataType)
    family = 7 <= dtype.code <= 17 ? "float" : get(FAMILIES, dtype.code + 1, nothing)
    family === nothing && return "unknown (DLPack type code $(dtype.code))"
    scalar = family == "bool" && dtype.bits == 8 ? family : string(family, dtype.bits)
    return dtype.lanes == 1 ? scalar : string(scalar, " x ", dtype.lanes)
end

function element_type(dtype::DLDataType)
    dtype === dtype_of(Float32) && return Float32
    return get(ELTYPES, dtype) do
        cure = name(dtype) == "bfloat16" ? "Run `using BFloat16s`, or convert" : "Convert"
        throw(ExchangeError(
            "Julia has no type for $(name(dtype)) elements. " *
                "$cure the tensor first, for example with `.float()`.",
        ))
    end
end

"""
Where an array's elements lie. Axes are in Julia's order, and strides count elements.

This is the one place where axes are reversed: see [`layout`](@ref) and [`write_tensor`](@ref).
"""
struct Layout
    eltype::DataType
    address::UInt # of the first element
    size::Vector{Int}
    strides::Vector{Int}
    writable::Bool
    device::Device
    dtype::DLDataType
    span::UnitRange{UInt} # the bytes from the lowest element to the highest

    function Layout(
        @nospecialize(T::DataType),
        dtype::DLDataType,
        address,
        size,
        strides,
        writable,
        device,
    )
        offsets, bytes = extent(size, strides), Int(dtype.bits) ÷ 8
        start = address + checked_mul(first(offsets), bytes) % UInt
        total = checked_mul(Base.checked_length(offsets), bytes)
        span = total == 0 ?
            UnitRange{UInt}(1, 0) :
            UnitRange{UInt}(start, start + total % UInt - 1)
        return new(T, address, size, strides, writable, device, dtype, span)
    end
end

Base.isempty(layout::Layout) = isempty(layout.span)

"The offsets, in elements from the first, that `size` and `strides` can reach."
function extent(size, strides)
    any(iszero, size) && return 0:-1
    low = high = 0
    for (n, stride) in zip(size, strides)
        reach = checked_mul(n - 1, stride)
        low = checked_add(low, min(reach, 0))
        high = checked_add(high, max(reach, 0))
    end
    return low:high
end

nbytes(layout::Layout) = Int(length(layout.span))

function lies_within(span::UnitRange{UInt}, start::UInt, nbytes::UInt)
    return isempty(span) || start <= first(span) && last(span) < start + nbytes
end

"Whether the elements lie as those of an `Array` do."
function ispacked(layout::Layout)
    isempty(layout) && return true
    expected = 1
    for (n, stride) in zip(layout.size, layout.strides)
        n == 1 || stride == expected || return false
        expected *= n
    end
    return true
end

# Consuming

"A tensor taken from a producer, who is owed exactly one call of [`delete`](@ref)."
struct Export
    managed::Ptr{Cvoid}
    versioned::Bool
end

const NO_EXPORT = Export(C_NULL, true)
const ENDED_EXPORT = Export(C_NULL, false) # something else holds the memory

function delete(taken::Export)
    taken.managed == C_NULL && return nothing
    # Every major version keeps the deleter in this place, so nothing else may be read.
    offset = taken.versioned ?
        fieldoffset(DLManagedTensorVersioned, 4) :
        fieldoffset(DLManagedTensor, 3)
    deleter = unsafe_load(Ptr{Ptr{Cvoid}}(taken.managed + offset))
    deleter == C_NULL || @outside ccall(deleter, Cvoid, (Ptr{Cvoid},), taken.managed)
    return nothing
end

"Take the tensor out of a `__dlpack__` capsule, and mark the capsule as used."
function take_capsule(capsule::PyPtr)
    for (fresh, used, versioned) in (
            ("dltensor_versioned", :used_dltensor_versioned, true),
            ("dltensor", :used_dltensor, false),
        )
        CPython.PyCapsule_IsValid(capsule, fresh) == 1 || continue
        managed = CPython.PyCapsule_GetPointer(capsule, fresh)
        CPython.PyCapsule_SetName(capsule, CPython.static_name(used))
        return Export(managed, versioned)
    end
    throw(ExchangeError(
        "`__dlpack__` did not give an unused DLPack capsule. " *
            "A capsule can be consumed once: ask the tensor for a new one.",
    ))
end

"The table in a `__dlpack_c_exchange_api__` capsule, or `nothing` if it is not one we know."
function exchange_api(capsule::PyPtr)
    CPython.PyCapsule_IsValid(capsule, "dlpack_exchange_api") == 1 || return nothing
    table = CPython.PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
    unsafe_load(Ptr{UInt32}(table)) == MAJOR_VERSION || return nothing
    return unsafe_load(Ptr{DLPackExchangeAPI}(table))
end

"Export `tensor`. Gives `NO_EXPORT`, with a Python error set, on failure."
function take_tensor(api::DLPackExchangeAPI, tensor::PyPtr)
    managed = Ref(C_NULL)
    status = @outside ccall(
        api.from_python,
        Cint,
        (PyPtr, Ref{Ptr{Cvoid}}),
        tensor,
        managed,
    )
    return status == 0 ? Export(managed[], true) : NO_EXPORT
end

function malformed(what::String)
    throw(ExchangeError(
        "the producer's DLPack tensor has $what. " *
            "Make a fresh copy of it in Python, and borrow that.",
    ))
end

function header(taken::Export)
    taken.versioned ||
        return unsafe_load(Ptr{DLManagedTensor}(taken.managed)).tensor, UInt64(0)
    major = unsafe_load(Ptr{UInt32}(taken.managed))
    major == MAJOR_VERSION ||
        malformed("major version $major, and only version $MAJOR_VERSION is known")
    managed = unsafe_load(Ptr{DLManagedTensorVersioned}(taken.managed))
    return managed.tensor, managed.flags
end

# By the producer's order of the axes.
axis_length(tensor::DLTensor, i::Integer) = Int(unsafe_load(tensor.shape, i))
axis_stride(tensor::DLTensor, i::Integer, packed::Int) = tensor.strides == C_NULL ?
    packed :
    Int(unsafe_load(tensor.strides, i))

"Check a producer's tensor and say where its elements lie."
function layout(taken::Export; writable::Bool = true)
    tensor, flags = header(taken)
    writable &= flags & (READ_ONLY | IS_COPIED) == 0 # a write to a copy would be lost
    device = tensor.device.type in HOST_DEVICES ? HOST : tensor.device
    T = element_type(tensor.dtype)
    rank = Int(tensor.ndim)
    0 <= rank <= MAX_RANK || malformed("rank $rank, outside 0 to $MAX_RANK")
    rank > 0 && tensor.shape == C_NULL && malformed("no shape")
    size, strides = zeros(Int, rank), zeros(Int, rank)
    count, overflow = 1, false
    for i in 1:rank
        size[i] = unsafe_load(tensor.shape, rank + 1 - i)
        size[i] < 0 && malformed("a negative length in its shape")
        strides[i] = axis_stride(tensor, rank + 1 - i, count)
        count, overflow = mul_with_overflow(count, max(size[i], 1))
        overflow && malformed("a shape or strides that overflow")
    end
    address = UInt(tensor.data) + tensor.byte_offset
    found = try
        Layout(T, tensor.dtype, address, size, strides, writable, device)
    catch err
        err isa OverflowError || rethrow()
        malformed("a shape or strides that overflow")
    end
    isempty(found) && return found
    tensor.data == C_NULL && malformed("null data")
    found.address % datatype_alignment(T) == 0 || malformed("misaligned data")
    return found
end

"The bytes of a packed, aligned, nonempty tensor of real numbers on the host, or else `nothing`."
function packed_span(tensor::DLTensor)
    tensor.device == HOST && tensor.dtype.code != COMPLEX && tensor.dtype.bits >= 8 ||
        return nothing
    count = 1
    for i in tensor.ndim:-1:1
        n = axis_length(tensor, i)
        n == 1 || axis_stride(tensor, i, count) == count || return nothing
        count *= n
    end
    address, size = UInt(tensor.data) + tensor.byte_offset, UInt(tensor.dtype.bits ÷ 8)
    count > 0 && address % size == 0 || return nothing
    return UnitRange{UInt}(address, address + count * size - 1)
end

# Producing

tensor_bytes(layout::Layout) = sizeof(DLManagedTensorVersioned) +
    2 * length(layout.size) * sizeof(Int64)

"Describe `layout` in a `block` of `tensor_bytes`, for a consumer who calls `deleter` on it."
function write_tensor(
    block::Ptr{Cvoid},
    layout::Layout,
    context::Ptr{Cvoid},
    deleter::Ptr{Cvoid},
)
    rank = length(layout.size)
    shape = Ptr{Int64}(block + sizeof(DLManagedTensorVersioned))
    strides = shape + rank * sizeof(Int64)
    for i in 1:rank
        unsafe_store!(shape, layout.size[i], rank + 1 - i)
        unsafe_store!(strides, layout.strides[i], rank + 1 - i)
    end
    data = Ptr{Cvoid}(layout.address)
    tensor = DLTensor(data, layout.device, rank, layout.dtype, shape, strides, 0)
    flags = layout.writable ? UInt64(0) : READ_ONLY
    unsafe_store!(
        Ptr{DLManagedTensorVersioned}(block),
        DLManagedTensorVersioned(
            MAJOR_VERSION,
            MINOR_VERSION,
            context,
            deleter,
            flags,
            tensor,
        ),
    )
    return block
end

"Import `block`. Gives `NULL`, with a Python error set and the deleter not called, on failure."
function give_tensor(api::DLPackExchangeAPI, block::Ptr{Cvoid})
    tensor = Ref(NULL)
    status = @outside ccall(api.to_python, Cint, (Ptr{Cvoid}, Ref{PyPtr}), block, tensor)
    return status == 0 ? tensor[] : NULL
end

"""
Describe the tensor in `block` again at `legacy`, as DLPack did before version 1.0. That takes the
place of all but the block's first two words, and has no flag for read-only memory.
"""
function rewrite_as_legacy(block::Ptr{Cvoid}, legacy::Ptr{Cvoid}, deleter::Ptr{Cvoid})
    (; tensor) = unsafe_load(Ptr{DLManagedTensorVersioned}(block))
    unsafe_store!(Ptr{DLManagedTensor}(legacy), DLManagedTensor(tensor, C_NULL, deleter))
    return legacy
end

"A capsule with no destructor: whoever makes it checks [`isunused`](@ref) afterwards."
function new_capsule(managed::Ptr{Cvoid}, versioned::Bool)
    name = CPython.static_name(versioned ? :dltensor_versioned : :dltensor)
    return CPython.PyCapsule_New(managed, name, C_NULL)
end

function isunused(capsule::PyPtr)
    return any(
        name -> CPython.PyCapsule_IsValid(capsule, name) == 1,
        ("dltensor_versioned", "dltensor"),
    )
end

end

using .DLPack: Layout
