# When Julia asks the Python half's pressure check, which then says how long to leave it alone.

"A kind of place from which checks are made. Each has its own clock, so that none is starved."
mutable struct Checkpoint
    const end_of_step::Bool
    due::UInt64 # by `time_ns`
end

const AT_CALL = Checkpoint(false, 0)
const AT_SCOPE_EXIT = Checkpoint(true, 0)

"Set during a check, and while the halves meet, whose own bridge calls must not start one."
const CHECKS_PAUSED = Ref(false)

function without_checks(f)
    return uninterrupted() do
        # or the checks could be left paused for good
        paused, CHECKS_PAUSED[] = CHECKS_PAUSED[], true
        try
            f()
        finally
            CHECKS_PAUSED[] = paused
        end
    end
end

"Check the pressure if a check is due. On the owner thread only."
@inline pulse(point::Checkpoint) = time_ns() < point.due ? nothing : check_when_due(point)

@noinline function check_when_due(point::Checkpoint)
    CHECKS_PAUSED[] && return nothing
    without_checks() do
        if point.due == 0 && !checks_automatically()
            point.due = typemax(UInt64)
        else
            _, wait = drive(:check, point.end_of_step)
            point.due = time_ns() + round(UInt64, 1.0e9 * wait::Float64)
        end
    end
    return nothing
end

function checks_automatically()
    try
        connect_halves()
    catch err
        err isa Union{SetupError, PythonError} || rethrow()
        return false # exchange works without the Python half, and what needs it says why not
    end
    return consume(as_result, call_half(:checks_automatically))::Bool
end

"""
    PyBridge.maybe_reclaim() -> Bool

Collect if memory is under pressure, and say whether it did. It is cheap enough for every step.
Scope exits and bridge calls run this check on their own.
"""
function maybe_reclaim()
    enter_python()
    return without_checks(() -> first(drive(:check, true))::Bool)
end

"Functions `(enabled::Bool) -> Bool` that add checks to another package's calls, or remove them."
const CALL_HOOKS = Function[]

"""
    PyBridge.govern!(; budget = nothing) -> Bool
    PyBridge.govern!(false)

Bound the memory of unmodified PythonCall code: its calls into Python run the pressure check,
which collects at the first sign of growth. `govern!(false)` undoes it.

`budget` is `"8GiB"`, `"8 GB"`, `"8g"`, `"80%"` or a number of bytes, and by default
`PYBRIDGE_BUDGET`. It applies to each device, and to the host's growth from now.

Returns whether PythonCall's calls are now checked. If they cannot be, it warns, and the settings
still hold for scopes and bridge calls.
"""
function govern!(enabled::Bool = true; budget = nothing)
    enter_python()
    try
        CPython.Py_DecRef(call_half(:set_budget, enabled, budget))
    catch err
        err isa PythonError && err.type == "ValueError" || rethrow()
        throw(ArgumentError(err.message))
    end
    AT_CALL.due = AT_SCOPE_EXIT.due = 0
    if enabled && isempty(CALL_HOOKS)
        @warn "PythonCall is not loaded, so only scopes and PyBridge's own calls are governed. " *
            "Run `using PythonCall` first, or put `@scope` before your loop."
    end
    return any(Bool[hook(enabled) for hook in CALL_HOOKS])
end

function govern!(budget; kwargs...)
    throw(ArgumentError("name the budget: `PyBridge.govern!(budget = $(repr(budget)))`"))
end
