# When the gate asks the Python half's pressure check, which then says how long to leave it alone.

"A kind of site from which checks are made. Each has its own clock, so that none is starved."
mutable struct Pulse
    const key::Int # of the site, as `pybridge/_governor/call_sites.py` numbers them
    due::UInt64    # by `time_ns`
end

const AT_CALL = Pulse(0, 0)
const AT_SCOPE_EXIT = Pulse(1, 0)

"Under `govern!`, one for each Python function. A fixed number, since programs can make functions."
const AT_FUNCTION = [Pulse(key + 1, 0) for key in 1:1021]
const GOVERNED = Ref(false)

"Check the pressure if a check is due. Inside the gate only."
@inline pulse(point::Pulse) = time_ns() < point.due ? nothing : check_when_due(point)

@noinline function check_when_due(point::Pulse)
    if point.due == 0 && !checks_automatically()
        set_pulses(typemax(UInt64))
    else
        # One number each way: a tuple would be half of a training step's garbage in Julia.
        wait = consume(as_result, call(:check, point.key))
        point.due = time_ns() + round(UInt64, 1.0e9 * wait::Float64)
    end
    return nothing
end

set_pulses(due) = foreach(point -> point.due = due, [AT_CALL; AT_SCOPE_EXIT; AT_FUNCTION])

"""
Return `f()`, a C function's result, between a check and a reading. `operation` tells a call of `subject`,
which is 0, from the other things that can be done with it.
"""
@inline function weighed(f, subject::PyPtr, operation::Int = 0)
    code = operation == 0 ? CPython.code_of(subject) : UInt(CPython.type_of(subject))
    point = AT_FUNCTION[mod1(code + operation, length(AT_FUNCTION))]
    (time_ns() < point.due || !can_enter()) && return f()
    guarded(() -> check_when_due(point))
    result = f()
    UInt(result) == 0 || weigh(point, PyPtr(result))
    return result
end

@noinline function weigh(point::Pulse, result::PyPtr)
    point.due == typemax(UInt64) && return nothing
    try
        guarded(() -> consume(as_result, call(:weigh, point.key)))
    catch
        # Ctrl-C, and the result has no owner yet
        CPython.Py_DecRef(result)
        rethrow()
    end
    return nothing
end

function checks_automatically()
    get(ENV, "PYBRIDGE_GOVERNOR", "") == "off" && return false
    try
        connect_halves()
    catch err
        err isa Union{SetupError, PythonError} || rethrow()
        @warn "Nothing collects under memory pressure (PYBRIDGE_GOVERNOR=off accepts that): " *
            sprint(showerror, err)
        return false # exchange works without the Python half
    end
    return consume(as_result, call(:checks_automatically))::Bool
end
