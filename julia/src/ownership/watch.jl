# Telling Python what Julia does through a lease. Before Python runs again, each tensor that Julia has
# written gets a new version, so that autograd notices. An Objective's vector is also *watched*: such
# a write then reaches the model, and Julia's first use after Python has run takes in torch's changes.
# Python's side is `pybridge/_objective/weights.py`.

"How many times the user's Python code may have run."
const PYTHON_RUNS = Ref(1)

is_watched(lease::Lease) = lease.seen != typemax(Int)
is_stale(lease::Lease) = lease.seen < PYTHON_RUNS[]

"Have writes through `lease` reported to the tensor `source`, whose reference it takes over."
function track!(lease::Lease, source::PyPtr, watched::Bool = false)
    lease.source, lease.link = source, 0
    watched && (lease.seen = 0)
    return nothing
end

"Before a use of a whole array. `python/writes.jl` has the methods that call Python."
@inline catch_up(lease::Lease) = is_stale(lease) ? take_in_changes(lease) : nothing

function take_in_changes end

"Before any write. It either throws or does nothing that LLVM can see, and so is hoisted out of loops."
@inline note_write(lease::Lease) = (check_unlocked(lease); queue_write(lease))

@inline function queue_write(lease::Lease)
    is_queued = WriteQueue.push(CPython.field_address(lease, :link), lease.link)
    return is_queued ? nothing : throw_locked(lease)
end

@inline function check_unlocked(lease::Lease)
    check_live(lease)
    return lease.lock == 0 ? nothing : throw_locked(lease)
end

@noinline function throw_locked(lease::Lease)
    is_retired(lease) &&
        throw(ReleasedError(
            "these are the parameters of an Objective that was closed, when a second Objective " *
                "took over its model or the model was released. A write would reach no model. " *
                "Use the newer Objective; one loss function can serve several purposes.",
        ))
    throw(ReadOnlyError(
        "an Objective's parameters cannot be written, or passed by pointer, between its " *
            "forward and backward passes: the gradient would be wrong. Update them after the " *
            "call returns, and in the loss use the model's own parameters.",
    ))
end

is_retired(lease::Lease) = lease.lock == 2

"The leases that have given out a pointer, through which BLAS may have written, and their checksums."
const EXPOSED = (lock = Threads.SpinLock(), leases = Pair{Lease, UInt32}[])

checksum(lease::Lease) = Runtime.crc32c(lease.address, lease.nbytes)

has_writes() = !WriteQueue.is_empty() || !isempty(EXPOSED.leases)

const LINK_OFFSET = fieldoffset(Lease, fieldindex(Lease, :link))

"The leases through which Julia has written since this was last called."
function take_written()
    for (lease, before) in @lock EXPOSED.lock splice!(
            EXPOSED.leases,
            eachindex(EXPOSED.leases),
        )
        lease.exposed = false
        lease.source == NULL || checksum(lease) == before || queue_write(lease)
    end
    return WriteQueue.take_all(LINK_OFFSET)
end
