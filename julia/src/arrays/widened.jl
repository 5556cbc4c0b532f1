# Half-precision tensors that a rule reads and writes as Float32.
#
# On the host a rule gets a Float32 copy, and the weights are rounded once, after it returns. To give
# the same result, the first write here moves the array to a Float32 block. As a rule that block is
# written and read in one kernel, and so is never allocated.

"Make writes to `a` and its views keep all of Float32's bits, until `write_back!` or `discard!`."
function keep_wide!(a::TorchArray)
    is_narrow = block_of(a).itemsize < sizeof(eltype(a)) && !isempty(a)
    is_narrow && (a.claim.narrow = Operand(a))
    return a
end

has_copy(claim::Claim) = claim.narrow !== nothing && claim.narrow.block !== claim.block

function wide_operand(claim::Claim)
    return Operand(claim.block, Float32, 0, claim.narrow.size, claim.narrow.strides)
end

function copy_on_write!(claim::Claim)
    narrow = claim.narrow
    (narrow === nothing || has_copy(claim)) && return nothing
    check_live(narrow.block)
    length = 1 + sum((narrow.size .- 1) .* narrow.strides)
    claim.block = Block(; narrow.block.place, itemsize = 4, dtype = "float32", length)
    return postpone_copy!(wide_operand(claim), narrow)
end

function postpone_copy!(target::Operand, source::Operand)
    load = Node(:load, source.eltype, Node[], source)
    return postponing(
        backlog -> postpone!(backlog, target, load, [load]);
        is_update = false,
    )
end

"Round what was written to `a` into its tensor."
function write_back!(a::TorchArray)
    has_copy(a.claim) &&
        postpone_copy!(prepare_write(a.claim.narrow), wide_operand(a.claim))
    return nothing
end

"Let go of the Float32 block of `a`, if it has one."
discard!(a::TorchArray) = (has_copy(a.claim) && drop!(block_of(a)); nothing)

"The nearest bfloat16, a type that Julia lacks unless a package is loaded."
function round_to_bfloat16(x::Float32)
    bits = reinterpret(UInt32, x)
    nearest = (bits + 0x7fff + (bits >> 16) & 0x01) & 0xffff0000
    return isnan(x) ? x : reinterpret(Float32, nearest)
end

round_to_bfloat16(x::Traced{Float32}) = record(:round_to_bfloat16, Float32, x)
