# A lease is Julia's hold on something that Python owns. The GIL guards all that is here, but for
# the list on which finalizers, and threads without the GIL, leave what is to be given back.

"The leases that end together. It is parametrised only to let `Lease` refer to it."
mutable struct LeaseSet{L}
    const leases::Chain{L, :before_in_scope, :after_in_scope}
    const parent::Union{Nothing, LeaseSet{L}}
    open::Bool
    result::Any # what leaves the scope with its leases intact
end

# With no arguments, a lease on nothing, for a handle whose memory is Julia's own.
Base.@kwdef mutable struct Lease
    live::Bool = true # whether Julia may use it; read at every element access
    # For `watch.jl`.
    source::PyPtr = NULL # the tensor that is told of writes
    link::UInt = WriteQueue.LAST
    exposed::Bool = false # whether it is in `EXPOSED`
    seen::Int = typemax(
        Int,
    ) # if it is watched, the `PYTHON_RUNS` with which it has caught up
    lock::UInt8 = 0 # set by Python, while an `Objective`'s parameters must not be written
    escaped::Bool = false # whether it may be written where a write cannot be followed
    deferred::Bool = false # set atomically, which `@kwdef` cannot declare
    holds::Int32 = 1 # one until it is settled, and one for each loan or `nogil` call
    tensor::DLPack.Export = DLPack.NO_EXPORT
    const object::PyPtr = NULL # an `Object`'s reference, or a torch tensor's storage
    origin::PyPtr = NULL # a weak reference to its argument, if that requires a gradient
    const address::UInt = 0
    const nbytes::Int = 0
    scope::Union{Nothing, LeaseSet{Lease}} = nothing # `nothing` once settled
    before_in_scope::Union{Nothing, Lease} = nothing
    after_in_scope::Union{Nothing, Lease} = nothing
    before::Union{Nothing, Lease} = nothing # in `LEASES`
    after::Union{Nothing, Lease} = nothing
    next_deferred::Union{Nothing, Lease} = nothing
    const made::Any = nothing # while tracing, a `Site`
    released::Any = nothing
    device::Union{Nothing, DeviceHold} = nothing
end

"Every lease that has not been given back, for the report."
const LEASES = Chain{Lease, :before, :after}()

const Scope = LeaseSet{Lease}

Scope(parent) = Scope(fieldtype(Scope, :leases)(), parent, true, nothing)

"Holds the leases that last until `release!` or collection."
const UNSCOPED = Scope(nothing)

"Take over `tensor`, which spans `span`, and the reference `object`. Either may be absent."
function Lease(scope::Scope, tensor::DLPack.Export, object::PyPtr, span::UnitRange, made)
    address, nbytes = isempty(span) ? (UInt(0), 0) : (first(span), Int(length(span)))
    lease = Lease(; tensor, object, address, nbytes, made)
    join!(scope, lease)
    push!(LEASES, lease)
    record!(lease, +1)
    return lease
end

function join!(scope::Scope, lease::Lease)
    push!(scope.leases, lease)
    lease.scope = scope
    return nothing
end

function leave!(scope::Scope, lease::Lease)
    delete!(scope.leases, lease)
    lease.scope = nothing
    return nothing
end

function move!(lease::Lease, target::Scope)
    scope = lease.scope
    scope === nothing && return nothing
    leave!(scope, lease)
    join!(target, lease)
    return nothing
end

@inline check_live(lease::Lease) = lease.live ? nothing : throw_released(lease)

@noinline function throw_released(lease::Union{Nothing, Lease} = nothing)
    throw(ReleasedError(
        "this handle or Object was released, by `release!`, by the end of its scope, " *
            "when the call from Python that received it returned, or when its tensor was " *
            "moved to shared memory. To hold it for longer, " *
            "call `keep(x)` before then, or take a copy with `Array(x)`." *
            (lease === nothing ? "" : " " * history(lease.made, lease.released)),
    ))
end

function settle!(lease::Lease)
    lease.live = false
    scope = lease.scope
    scope === nothing && return nothing
    leave!(scope, lease)
    if lease.device !== nothing
        free_reference(lease.device)
        ReturnQueue.drain(close_loan!)
    end
    return drop_hold!(lease)
end

function report_writes end

function drop_hold!(lease::Lease)
    (lease.holds -= 1) == 0 || return nothing
    lease.source != NULL && (lease.link != 0 || lease.exposed) || return give_back!(lease)
    try
        return report_writes()
    finally
        give_back!(lease)
    end
end

function give_back!(lease::Lease)
    source, lease.source, lease.link = lease.source, NULL, WriteQueue.LAST
    delete!(LEASES, lease)
    record!(lease, -1)
    lease.device === nothing || end_device_hold!(lease.device)
    DLPack.delete(lease.tensor)
    CPython.Py_DecRef(lease.object)
    source == NULL || CPython.Py_DecRef(source)
    has_origin(lease) && (LEDGER.with_origin -= 1; CPython.Py_DecRef(lease.origin))
    return nothing
end

has_origin(lease::Lease) = lease.origin != NULL

mutable struct DeferredLeases
    @atomic first::Union{Nothing, Lease}
end

const DEFERRED = DeferredLeases(nothing)

function defer!(lease::Lease)
    flag = Ptr{UInt8}(CPython.field_address(lease, :deferred))
    GC.@preserve(lease, unsafe_swap!(flag, 0x01, :acquire_release)) == 0 || return nothing
    while true
        first = @atomic DEFERRED.first
        lease.next_deferred = first
        (@atomicreplace DEFERRED.first first => lease).success && return nothing
    end
end

function settle_deferred!()
    (@atomic :monotonic DEFERRED.first) === nothing && return nothing
    lease = @atomicswap DEFERRED.first = nothing
    while lease !== nothing
        next = lease.next_deferred
        lease.next_deferred = nothing
        settle!(lease)
        lease = next
    end
    return nothing
end

# A lease is the finalizer of whatever it backs. That takes no lock and does not enter Python.
function (lease::Lease)(@nospecialize(_))
    lease.live || return nothing
    lease.live = false
    return defer!(lease)
end
