# Julia's rungs of the ladder. Their order, and the measuring, are in `pybridge/_governor`.

"Functions that empty other packages' release queues. Extensions add theirs."
const FOREIGN_QUEUES = Function[]

"Run one rung, and return how many leases and loans it ended."
function climb(rung::String)
    before = LEDGER.ended
    # An interrupt in a finalizer would be printed and lost, along with that release.
    disable_sigint() do
        if rung == "julia_full"
            LEDGER.full_collections += 1
            GC.gc(true)
        elseif rung == "julia_minor"
            LEDGER.minor_collections += 1
            GC.gc(false)
        elseif rung == "caches" && BACKEND[] !== nothing
            empty_pool(BACKEND[])
        end
        foreach(drain -> drain(), FOREIGN_QUEUES)
        drain!()
    end
    return LEDGER.ended - before
end

"Make the Python half's generator `name(args...)`, run the rungs it yields, and give its result."
function drive(name::Symbol, args...)
    return disable_sigint() do
        consume(call_half(name, args...)) do steps
            wanted = consume(as_result, call_half(:advance, steps, nothing))
            while wanted isa String
                wanted = consume(as_result, call_half(:advance, steps, climb(wanted)))
            end
            wanted::Tuple
        end
    end
end

"""
    PyBridge.reclaim() -> (; freed_bytes, stages)

Give back all that can be given back now, from both collectors and from torch's caches. `stages`
pairs the name of each stage with its bytes. The last, `"caches"`, is memory that was already free
and has gone back to the system, so it is no part of `freed_bytes`.

This takes a full collection or more, so keep it out of the training step.
"""
function reclaim()
    enter_python()
    freed_bytes, stages = drive(:reclaim_steps)
    return (; freed_bytes, stages = Pair{String, Int}[Pair(stage...) for stage in stages])
end
