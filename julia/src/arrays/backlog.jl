# Writes that wait, so that neighbours become one kernel and a failure changes nothing. They wait only
# inside `postponing`, and the gate lands them before any other call into Python.

"Writes of one size that can be made element by element, in one pass."
Base.@kwdef struct Kernel
    number::Int = KERNELS[] += 1
    stores::Vector{Pair{Operand, Node}} = []
    loads::Vector{Pair{Operand, Node}} = []
end

"A function to call between kernels, and the storages that it reads."
struct Action
    number::Int
    f::Any
    storages::Vector{Storage}
end

const KERNELS = Ref(0)
const MIB = 2^20

Base.@kwdef mutable struct Backlog
    const task::Task = current_task()
    const visit::Union{Nothing, Visit}
    const is_update::Bool
    const queue::Vector{Any} = [] # kernels and actions
    const made::Vector{Storage} = Storage[]
    const pinned::Vector{Lease} = Lease[]
    before_landing::Any = Returns(nothing)
    has_landed::Bool = false
    worth_collecting::Int = MIB # bytes
    allocated::Int = 0          # bytes made since `drop_landed!` last looked
end

"The backlog that this task's writes may join: not that of a caller which Python is between."
function own_backlog()
    lane = lane_of(task_state())
    backlog = lane.backlog
    backlog isa Backlog || return nothing
    return backlog.task === current_task() && backlog.visit === lane.top ? backlog : nothing
end

"""
Return `f(backlog)`, and then make its writes. If it `is_update`, the arrays that it made and let go
of are not written at all.

If it throws, the writes that still wait are never made. But if some were needed early, an array's
update may be half made. Then those up to the last action, which ends an update, are made too.
"""
function postponing(f; is_update::Bool = true)
    outer = own_backlog()
    outer === nothing || return f(outer)
    lane = cross(() -> lane_of(task_state()); own = true)
    other, backlog = lane.backlog, Backlog(; visit = lane.top, is_update)
    try
        lane.backlog = backlog
        result = f(backlog)
        is_update && drop_temporaries!(backlog)
        backlog()
        return result
    catch
        backlog.has_landed && cancel!(backlog, findlast(x -> x isa Action, backlog.queue))
        is_update && drop_temporaries!(backlog)
        # Those that were in use during a collection are old, and a retry may need their memory.
        is_held(storage) = storage.tensor !== nothing && !storage.dropped
        is_update && any(is_held, backlog.made) && drop_temporaries!(backlog; full = true)
        backlog.has_landed && backlog()
        rethrow()
    finally
        guarded() do
            lane.backlog = other
            cancel!(backlog)
            unpin!(backlog)
        end
    end
end

"Only the collector knows whether an array that a rule made is still in use."
function drop_temporaries!(backlog::Backlog; full::Bool = false)
    sum(storage_bytes, backlog.made; init = 0) < backlog.worth_collecting && return nothing
    full ? (LEDGER.full_collections += 1) : (LEDGER.minor_collections += 1)
    GC.gc(full)
    for storage in backlog.made
        storage.ref.value === nothing && drop!(storage)
    end
    return nothing
end

"""
Whether the governor can be left out. Its collection in the middle of an update would age the temporaries
that are in use, and only a full one could then free them.
"""
function collects_for_itself()
    backlog = own_backlog()
    return backlog !== nothing && backlog.is_update && backlog.allocated < 128MIB
end

"Between two updates: free the temporaries that have been allocated, once they are worth a collection."
function drop_landed!(backlog::Backlog)
    backlog.has_landed && backlog.allocated >= 8MIB || return nothing
    drop_temporaries!(backlog)
    filter!(storage -> !storage.dropped, backlog.made)
    backlog.allocated = 0
    return nothing
end

"Free `storage` once the kernels that use it have run."
drop!(storage::Storage) = storage.last_kernel == 0 ?
    release!(storage) :
    (storage.dropped = true)

"Land what waits."
function (backlog::Backlog)()
    isempty(backlog.queue) && return nothing
    return cross(; quiet = true, landing = true) do
        try
            backlog.before_landing()
            backlog.has_landed = true
            while !isempty(backlog.queue)
                land_group!(backlog)
            end
        finally
            # A kernel that failed may have written, and must not run again.
            cancel!(backlog)
            unpin!(backlog)
        end
    end
end

unpin!(backlog::Backlog) = (
    foreach(drop_hold!, backlog.pinned);
    empty!(backlog.pinned);
    nothing
)

"Give up what waits, but for the first `kept` entries."
function cancel!(backlog::Backlog, kept::Union{Nothing, Int} = nothing)
    queue = backlog.queue
    length(queue) > something(kept, 0) || return nothing
    cancelled = splice!(queue, (something(kept, 0) + 1):length(queue))
    foreach(
        entry -> foreach(storage -> storage.last_kernel = 0, storages_of(entry)),
        cancelled,
    )
    for entry in queue, storage in storages_of(entry)
        storage.last_kernel = entry.number
    end
    for entry in cancelled, storage in storages_of(entry)
        is_blank = storage.tensor === nothing && storage.initial === nothing
        storage.last_kernel == 0 && (storage.dropped || is_blank) && release!(storage)
    end
    return nothing
end

"The most bytes that the waiting kernels allocate at once."
function peak_bytes(backlog::Backlog)
    held, bytes, peak = Base.IdSet{Storage}(), 0, 0
    for entry in backlog.queue
        storages = unique!(filter(
            b -> b.tensor === nothing && is_wanted(b),
            storages_of(entry),
        ))
        for storage in storages
            storage in held || (push!(held, storage); bytes += storage_bytes(storage))
        end
        peak = max(peak, bytes)
        for storage in storages
            storage.dropped &&
                storage.last_kernel == entry.number &&
                (bytes -= storage_bytes(storage))
        end
    end
    return peak
end

"Keep the memory of `storage` until `number`, which is that of a kernel, has run."
function use!(backlog::Backlog, storage::Storage, number::Int)
    storage.last_kernel == number && return nothing
    storage.last_kernel = number
    storage.uses += 1
    storage.tensor === nothing && return nothing
    return guarded(() -> last(push!(backlog.pinned, lease_of(storage.tensor))).holds += 1)
end

function after_use!(entry::Union{Kernel, Action})
    for storage in storages_of(entry)
        storage.last_kernel == entry.number || continue
        storage.last_kernel = 0
        storage.dropped && release!(storage)
    end
    return nothing
end

"Call `f()`, which reads `storages`, once the writes before it have landed."
function afterwards!(f, backlog::Backlog, storages::Vector{Storage})
    number = KERNELS[] += 1
    for storage in storages
        storage.needed = true
        use!(backlog, storage, number)
    end
    push!(backlog.queue, Action(number, f, storages))
    return nothing
end

function can_join(kernel::Kernel, target::Operand, sources::Vector{Operand})
    lead = first(first(kernel.stores))
    lead.size == target.size && lead.storage.place == target.storage.place || return false
    lead.storage.owner == target.storage.owner || return false
    return !any(pair -> clashes(first(pair), target), kernel.loads) &&
        !any(a -> any(pair -> clashes(first(pair), a), kernel.stores), [target; sources])
end

"""
Write `value` to `target`. In it, each of `loads` stands for an array of the same size, and none
of them clashes with `target`.
"""
function postpone!(backlog::Backlog, target::Operand, value::Node, loads::Vector{Node})
    kernel = isempty(backlog.queue) ? nothing : last(backlog.queue)
    if !(
            kernel isa Kernel &&
                can_join(kernel, target, Operand[load.value for load in loads])
        )
        kernel = last(push!(backlog.queue, Kernel()))::Kernel
    end
    return join_kernel!(backlog, kernel, target, value, loads)
end

function join_kernel!(backlog::Backlog, kernel::Kernel, target::Operand, value::Node, loads)
    foreach(load -> load!(backlog, kernel, load), loads)
    filter!(pair -> !coincides(first(pair), target), kernel.stores)
    push!(kernel.stores, target => value)
    use!(backlog, target.storage, kernel.number)
    return nothing
end

function load!(backlog::Backlog, kernel::Kernel, load::Node)
    source = load.value::Operand
    for list in (kernel.stores, kernel.loads), (known, node) in list
        coincides(known, source) && return (load.known = node; nothing)
    end
    source.storage.needed = true
    use!(backlog, source.storage, kernel.number)
    push!(kernel.loads, source => load)
    return nothing
end

is_wanted(storage::Storage) = !storage.dropped ||
    storage.needed ||
    storage.tensor !== nothing

storages_of(action::Action) = action.storages
storages_of(kernel::Kernel) = Storage[
    first(pair).storage
    for pair in [kernel.stores; kernel.loads]
]

"Land the writes that a read of `sources` would otherwise miss."
function land_before(sources::Vector{Operand})
    backlog = own_backlog()
    backlog === nothing && return cross(Returns(nothing); own = true)
    # A rank whose shard is empty must land when the others do, since landing may ask for a collective.
    meets(a, b) = overlaps(a, b) || is_split(a.storage.place) && a.storage === b.storage
    touches(pair) = any(source -> meets(source, first(pair)), sources)
    any(kernel -> kernel isa Kernel && any(touches, kernel.stores), backlog.queue) &&
        backlog()
    return nothing
end
