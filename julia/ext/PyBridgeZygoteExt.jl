"Zygote as the source of `pybridge.differentiable`'s pullbacks."
module PyBridgeZygoteExt

using PyBridge: PyBridge
using Zygote: Zygote

copied(seed) = seed isa Tuple ?
    map(copied, seed) :
    seed isa AbstractArray ? Array(seed) : seed

function pullback(f, args...)
    y, back = Zygote.pullback(f, args...)
    # Zygote gives one `nothing` for all when the result depends on no argument.
    return y, dy -> something(back(copied(dy)), map(Returns(nothing), args))
end

__init__() = PyBridge.AUTODIFFS[:Zygote] = pullback

end
