"""
    PyBridge.nogil(f)

A callable that runs `f` with the GIL let go, so that Python's other threads run meanwhile. The memory
of the handles in `f` and in its arguments stays valid until it returns, whoever releases them.

PyBridge's and PythonCall's calls take the GIL back for as long as they need it. PyCall's cannot be
made to, and would crash.
"""
nogil(@nospecialize(f)) = NoGil(f)

struct NoGil <: Function
    f::Any
end

function (unlocked::NoGil)(@nospecialize(args...); kwargs...)
    if JLOptions().handle_signals == 0
        @warn "`nogil` keeps the GIL, because Julia's threads cannot run at once without its " *
            "signal handlers. Set PYTHON_JULIACALL_HANDLE_SIGNALS=yes." maxlog = 1
    elseif can_enter()
        return guarded() do
            pinned = reachable_leases((unlocked, args, kwargs))
            filter!(lease -> lease.scope !== nothing, pinned)
            foreach(lease -> lease.holds += 1, pinned)
            try
                visiting(state -> run_for_python(state, unlocked.f, args, kwargs), true)
            finally
                foreach(drop_hold!, pinned)
            end
        end
    end
    return unlocked.f(args...; kwargs...)
end

nogil_for_python(@nospecialize(f)) = nogil(julia_value(f, "the function"))
