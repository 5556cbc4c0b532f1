# Julia throws Ctrl-C at any safepoint, and the likeliest is the first after a long Python call,
# when the result has no owner yet. So the bridge's own work runs with interrupts held back.

const HOLDING_INTERRUPTS = Ref(false)

"Return `f()`, and only then throw an interrupt that came meanwhile. On the owner thread only."
@inline function uninterrupted(f)
    HOLDING_INTERRUPTS[] && return f()
    return disable_sigint() do
        HOLDING_INTERRUPTS[] = true
        try
            f()
        finally
            HOLDING_INTERRUPTS[] = false
        end
    end
end

"Return `f()`, a user's function that Python calls, which Ctrl-C must be able to stop."
function interruptible(f)
    HOLDING_INTERRUPTS[] || return f()
    try
        HOLDING_INTERRUPTS[] = false
        return reenable_sigint(f)
    finally
        HOLDING_INTERRUPTS[] = true
    end
end
