# Julia's rungs of the ladder. The order, and the measuring, are in `pybridge/_reclaim.py`.

"Functions that empty other packages' release queues. Extensions add theirs."
const FOREIGN_QUEUES = Function[]

function drain_all!()
    drain!()
    foreach(drain -> drain(), FOREIGN_QUEUES)
    return nothing
end

"Run Julia's collector, and finish the releases that it queues."
function collect_julia(full::Bool)
    if full
        LEDGER.full_collections += 1
    else
        LEDGER.minor_collections += 1
    end
    GC.gc(full)
    return drain_all!()
end

"""
    PyBridge.reclaim() -> (; freed_bytes, stages)

Give back all that can be given back now, from both collectors and from torch's caches. `stages`
pairs the name of each stage with the bytes that it freed. This takes a full collection or more,
so keep it out of the training step.
"""
function reclaim()
    enter_python()
    freed_bytes, stages = consume(as_result, call_half(:reclaim_for_julia))
    return (; freed_bytes, stages = Pair{String, Int}[
        name => bytes
        for (name, bytes) in stages
    ])
end
