# When the gate asks the Python half's pressure check, which then says how long to leave it alone.

"A kind of place from which checks are made. Each has its own clock, so that none is starved."
mutable struct Pulse
    const end_of_step::Bool
    due::UInt64 # by `time_ns`
end

const AT_CALL = Pulse(false, 0)
const AT_SCOPE_EXIT = Pulse(true, 0)

"Check the pressure if a check is due. Inside the gate only."
@inline pulse(point::Pulse) = time_ns() < point.due ? nothing : check_when_due(point)

@noinline function check_when_due(point::Pulse)
    if point.due == 0 && !checks_automatically()
        AT_CALL.due = AT_SCOPE_EXIT.due = typemax(UInt64)
    else
        _, wait = consume(as_result, call(:check, point.end_of_step))
        point.due = time_ns() + round(UInt64, 1.0e9 * wait::Float64)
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
