# The torch memory under a `TorchArray`, and which parts of it two arrays share.

"A device and, for a DTensor that is split over ranks, its layout's number and this rank's length."
struct Placement
    device::String
    sharding::Int
    held::Int
end

is_split(place::Placement) = place.sharding != 0

"One tensor. Inside `postponing` it is allocated only when a kernel needs it."
Base.@kwdef mutable struct Storage
    const place::Placement
    const itemsize::Int
    const dtype::String
    const length::Int = 0 # if it is ours to allocate
    tensor::Union{Nothing, Object} = nothing
    address::UInt = 0      # of its storage
    initial::Any = nothing # what it is filled with when it is allocated
    ref::WeakRef = WeakRef()
    dropped::Bool = false # nothing can reach it but the kernels that are waiting
    needed::Bool = false  # its values must be in memory
    written::Bool = false # a write to it has begun, and does not merely wait
    last_kernel::Int = 0
    uses::Int = 0 # by so many kernels
    owner::Int = 0 # which of the parameters that a rule has at once it is of, or was made from
end

function check_live(storage::Storage)
    storage.dropped && throw_released()
    return storage.tensor === nothing || check_live(lease_of(storage.tensor))
end

held_length(storage::Storage) = is_split(storage.place) ?
    storage.place.held :
    storage.length
storage_bytes(storage::Storage) = held_length(storage) * storage.itemsize

function allocate!(storage::Storage)
    if storage.tensor === nothing
        (; place, dtype, initial) = storage
        count = held_length(storage)
        guarded() do
            tensor, storage.address = ask(:new_storage, place.device, dtype, count, initial)
            storage.tensor = keep(tensor)
        end
    end
    return lease_of(storage.tensor)
end

function begin_write!(storage::Storage)
    storage.written = true
    lease = storage.tensor === nothing ? nothing : lease_of(storage.tensor)
    return lease === nothing || lease.link != 0 ? nothing : queue_write(lease)
end

"Have torch do some of a `TorchArray`'s work, which is no reason to bring a model up to date."
function ask_torch(name::Symbol, @nospecialize(args...))
    return ask(name, args...; own = true, quiet = collects_for_itself())
end

function release!(storage::Storage)
    storage.dropped = true
    return storage.tensor === nothing ? nothing : release!(storage.tensor)
end

"An array as a kernel sees it. Its type says nothing of it, so that the kernels' code compiles once."
struct Operand
    storage::Storage
    eltype::DataType
    offset::Int
    size::Vector{Int}
    strides::Vector{Int}
end

"What every array on a storage holds, and kernels do not. Its death shows that the storage is a temporary."
mutable struct StorageRef
    storage::Storage
    # The half-precision tensor that it stands for, if any. See `widened.jl`.
    narrow::Union{Nothing, Operand}
end

StorageRef(storage::Storage) = StorageRef(storage, nothing)

"`a` as a broadcast of `size` reads it."
function stretched(a::Operand, size::Vector{Int})
    a.size == size && !any(isone, size) && return a
    strides = Int[get(a.size, i, 1) == 1 ? 0 : a.strides[i] for i in eachindex(size)]
    return Operand(a.storage, a.eltype, a.offset, size, strides)
end

function byte_range(a::Operand)
    (; place, itemsize, address) = a.storage
    steps = sum(i -> (a.size[i] - 1) * a.strides[i], eachindex(a.size); init = 0)
    count = is_split(place) ? place.held : prod(a.size) == 0 ? 0 : steps + 1
    return Span(address + a.offset * itemsize, address + (a.offset + count) * itemsize)
end

function overlaps(a::Operand, b::Operand)
    ours, theirs = a.storage, b.storage
    comparable = ours === theirs ||
        ours.address != 0 && theirs.address != 0 && ours.place.device == theirs.place.device
    return comparable && byte_range(a) == byte_range(b)
end

"Whether each index names the same element in both."
function coincides(a::Operand, b::Operand)
    a.storage.address == b.storage.address || overlaps(a, b) || return false
    a.eltype === b.eltype && a.size == b.size && a.strides == b.strides || return false
    a.storage === b.storage && return a.offset == b.offset
    return a.storage.dtype == b.storage.dtype &&
        overlaps(a, b) &&
        byte_range(a).start == byte_range(b).start
end

clashes(a::Operand, b::Operand) = overlaps(a, b) && !coincides(a, b)

# It crosses as a tensor, with the axes reversed.
function to_python(a::Operand, ::Outbound)
    layout = Tuple(reverse(a.size)), Tuple(reverse(a.strides)), a.offset
    return call(
        :tensor_of,
        allocate!(a.storage).object,
        layout...,
        a.storage.place.sharding,
    )
end

"The fewest axes that cover `operands`, of one size, in the order of the first whole one's memory."
function merged_axes(operands::Vector{Operand})
    lead = first(operands)
    is_split(lead.storage.place) &&
        return [lead.storage.place.held], [[1] for _ in operands]
    size, strides = Int[], [Int[] for _ in operands]
    whole = findfirst(a -> !any(iszero, a.strides), operands)
    for axis in sortperm(operands[something(whole, 1)].strides; rev = true)
        n = lead.size[axis]
        n == 1 && continue
        joins = !isempty(size) &&
            all(i -> last(strides[i]) == n * operands[i].strides[axis], eachindex(operands))
        push!(size, joins ? n * pop!(size) : n)
        for (steps, operand) in zip(strides, operands)
            joins && pop!(steps)
            push!(steps, operand.strides[axis])
        end
    end
    return isempty(size) ? ([1], [[1] for _ in operands]) : (size, strides)
end
