"""
Julia's sampling profiler, which must not start inside a Python program on Linux.

Its timer sends SIGUSR1. Julia blocks that signal on every thread, and awaits it on one of its own. A
Python program keeps its own signals, so there the first sample would end the process.
"""
module PyBridgeProfileExt

using Profile: Profile
using PyBridge: SetupError, isprecompiling

const SIGUSR1 = 10

function is_blocked(signal::Int)
    mask = zeros(UInt8, 128)
    @ccall pthread_sigmask(0::Cint, C_NULL::Ptr{Cvoid}, mask::Ptr{UInt8})::Cint
    return @ccall(sigismember(mask::Ptr{UInt8}, signal::Cint)::Cint) == 1
end

function refuse()
    throw(SetupError(
        "Julia's profiler needs the signal SIGUSR1, which in this process belongs to Python. Run " *
            "the code from a Julia program to profile it, or use `@time` or `Profile.Allocs`.",
    ))
end

function __init__()
    (!Sys.islinux() || isprecompiling() || is_blocked(SIGUSR1)) && return nothing
    # Every way to start sampling calls this, and Julia has no hook for it.
    @eval Profile.start_timer(::Bool = false) = refuse()
    return nothing
end

end
