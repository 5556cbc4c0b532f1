# Julia's stages of `reclaim`. Their order, and the measuring, are in `pybridge/_governor`.

"Functions that empty other packages' release queues. Extensions add theirs."
const FOREIGN_QUEUES = Function[]

"Functions that leave other packages' garbage for a single collection to find. Extensions add theirs."
const BEFORE_COLLECTION = Function[]

"Run one stage, inside the gate, and return how many leases and loans it ended."
function climb(stage::String)
    before = LEDGER.ended
    startswith(stage, "julia_") && foreach(prepare -> prepare(), BEFORE_COLLECTION)
    if stage == "julia_full"
        LEDGER.full_collections += 1
        GC.gc(true)
    elseif stage == "julia_renewal"
        LEDGER.full_collections += 1
        Runtime.begin_renewal()
    elseif stage == "julia_minor"
        LEDGER.minor_collections += 1
        GC.gc(false)
    elseif stage == "caches" && BACKEND[] !== nothing
        empty_pool(BACKEND[])
    end
    foreach(drain -> drain(), FOREIGN_QUEUES)
    drain!()
    return LEDGER.ended - before
end

"""
    PyBridge.reclaim() -> (; freed_bytes, stages)

Free all the garbage of both languages now, and empty torch's caches. `stages` pairs the name of
each stage with its bytes. The last, `"caches"`, is memory that was already free and has gone back
to the system, so `freed_bytes` does not count it.

This takes a full collection or more, so keep it out of the training step.
"""
function reclaim()
    freed_bytes, stages = ask(:reclaim; quiet = true)
    return (; freed_bytes, stages = Pair{String, Int}[Pair(stage...) for stage in stages])
end

"""
    PyBridge.maybe_reclaim() -> Bool

Collect garbage if memory has grown enough to need it, and return whether it did. It is cheap enough
for every step. The end of a scope and PyBridge's calls into Python run this check on their own.
"""
maybe_reclaim() = ask(:maybe_reclaim; quiet = true)::Bool

"Functions `(enabled::Bool) -> Bool` that add checks to another package's calls, or remove them."
const CALL_HOOKS = Function[]

"""
    PyBridge.govern!(; budget = nothing) -> Bool
    PyBridge.govern!(false)

Stop PythonCall code from piling up dead tensors, with no other change to it. From now on its calls
into Python check memory, and collect garbage at the first sign of growth. `govern!(false)` undoes it.

`budget` is `"8GiB"`, `"8 GB"`, `"8g"`, `"80%"` or a number of bytes, and by default
`PYBRIDGE_BUDGET`. It applies to each device, and to the growth of CPU memory from now. It only
says when to collect, and makes no allocation fail.

Returns whether PythonCall's calls are now checked. If they cannot be, it warns, and the settings
still hold for scopes and for PyBridge's own calls.
"""
function govern!(enabled::Bool = true; budget = nothing)
    try
        ask(:govern, enabled, budget; quiet = true)
    catch err
        err isa PythonError && err.type == "ValueError" || rethrow()
        throw(ArgumentError(err.message))
    end
    set_pulses(0)
    GOVERNED[] = enabled
    if enabled && isempty(CALL_HOOKS)
        @warn "PythonCall is not loaded, so only scopes and PyBridge's own calls are governed. " *
            "Run `using PythonCall` first, or put `@scope` before your loop."
    end
    return any(Bool[hook(enabled) for hook in CALL_HOOKS])
end

function govern!(budget; kwargs...)
    throw(ArgumentError("name the budget: `PyBridge.govern!(budget = $(repr(budget)))`"))
end
