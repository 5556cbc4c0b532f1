# The torch memory under a `TorchArray`, and which parts of it two arrays share.

"A device and, for a DTensor that is split over ranks, its layout's number and this rank's length."
struct Place
    device::String
    sharding::Int
    held::Int
end

is_split(place::Place) = place.sharding != 0

"One tensor. Inside `postponing` it is allocated only when a kernel needs it."
Base.@kwdef mutable struct Block
    const place::Place
    const itemsize::Int
    const dtype::String
    const length::Int = 0 # if it is ours to allocate
    tensor::Union{Nothing, Object} = nothing
    address::UInt = 0      # of its storage
    initial::Any = nothing # what it is filled with when it is allocated
    claim::WeakRef = WeakRef()
    dropped::Bool = false # nothing can reach it but the kernels that are waiting
    needed::Bool = false  # its values must be in memory
    written::Bool = false # a write to it has begun, and does not merely wait
    last_kernel::Int = 0
end

function check_live(block::Block)
    block.dropped && throw_released()
    return block.tensor === nothing || check_live(lease_of(block.tensor))
end

held_length(block::Block) = is_split(block.place) ? block.place.held : block.length
block_bytes(block::Block) = held_length(block) * block.itemsize

function allocate!(block::Block)
    if block.tensor === nothing
        (; place, dtype, initial) = block
        count = held_length(block)
        guarded() do
            tensor, block.address = ask(:new_block, place.device, dtype, count, initial)
            block.tensor = keep(tensor)
        end
    end
    return lease_of(block.tensor)
end

function release!(block::Block)
    block.dropped = true
    return block.tensor === nothing ? nothing : release!(block.tensor)
end

"An array as a kernel sees it. Its type says nothing of it, so that the kernels' code compiles once."
struct Operand
    block::Block
    eltype::DataType
    offset::Int
    size::Vector{Int}
    strides::Vector{Int}
end

"What every array on a block holds, and kernels do not. Its death shows that the block is a temporary."
mutable struct Claim
    block::Block
    # The half-precision tensor that it stands for, if any. See `widened.jl`.
    narrow::Union{Nothing, Operand}
end

Claim(block::Block) = Claim(block, nothing)

"`a` as a broadcast of `size` reads it."
function stretched(a::Operand, size::Vector{Int})
    strides = Int[get(a.size, i, 1) == 1 ? 0 : a.strides[i] for i in eachindex(size)]
    return Operand(a.block, a.eltype, a.offset, size, strides)
end

function byte_range(a::Operand)
    (; place, itemsize, address) = a.block
    steps = sum(i -> (a.size[i] - 1) * a.strides[i], eachindex(a.size); init = 0)
    count = is_split(place) ? place.held : prod(a.size) == 0 ? 0 : steps + 1
    return Span(address + a.offset * itemsize, address + (a.offset + count) * itemsize)
end

function overlaps(a::Operand, b::Operand)
    ours, theirs = a.block, b.block
    comparable = ours === theirs ||
        ours.address != 0 && theirs.address != 0 && ours.place.device == theirs.place.device
    return comparable && byte_range(a) == byte_range(b)
end

"Whether each index names the same element in both."
function coincides(a::Operand, b::Operand)
    a.block.address == b.block.address || overlaps(a, b) || return false
    a.eltype === b.eltype && a.size == b.size && a.strides == b.strides || return false
    a.block === b.block && return a.offset == b.offset
    return a.block.dtype == b.block.dtype &&
        overlaps(a, b) &&
        byte_range(a).start == byte_range(b).start
end

clashes(a::Operand, b::Operand) = overlaps(a, b) && !coincides(a, b)

# It crosses as a tensor, with the axes reversed.
function to_python(a::Operand, ::Outbound)
    layout = Tuple(reverse(a.size)), Tuple(reverse(a.strides)), a.offset
    return call(:tensor_of, allocate!(a.block).object, layout..., a.block.place.sharding)
end

"The fewest axes that cover `operands`, of one size, in the order of the first one's memory."
function merged_axes(operands::Vector{Operand})
    lead = first(operands)
    is_split(lead.block.place) && return [lead.block.place.held], [[1] for _ in operands]
    size, strides = Int[], [Int[] for _ in operands]
    for axis in sortperm(lead.strides; rev = true)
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
