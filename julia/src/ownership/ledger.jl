Base.@kwdef mutable struct Ledger
    borrowed::Int = 0
    borrowed_bytes::Int = 0
    lent::Int = 0
    lent_bytes::Int = 0
    minor_collections::Int = 0
    full_collections::Int = 0
    with_origin::Int = 0 # leases on tensors that came from Python with a graph
    ended::Int = 0 # leases and loans of every kind, by which `reclaim` sees its progress
end

const LEDGER = Ledger()

function record!(lease::Lease, change::Int)
    LEDGER.ended += change < 0
    lease.tensor === DLPack.NO_EXPORT && return nothing
    LEDGER.borrowed += change
    LEDGER.borrowed_bytes += change * lease.nbytes
    return nothing
end

function record!(loan::Loan, change::Int)
    LEDGER.ended += change < 0
    loan.nbytes === nothing && return nothing
    LEDGER.lent += change
    LEDGER.lent_bytes += change * loan.nbytes
    return nothing
end

"Finish the releases that finalizers, deleters and other threads have queued."
function drain!()
    settle_deferred!()
    return ReturnQueue.drain(close_loan!)
end
