"Functors' walks, on which Flux, Lux and Optimisers.jl rest, stop at the bridge's objects."
module PyBridgeFunctorsExt

using Functors: Functors
using PyBridge: PyBridge

# Beneath each is a lease, whose links lead to every other lease and back.
Functors.@leaf PyBridge.Object
Functors.@leaf PyBridge.Objective
Functors.@leaf PyBridge.Replay
Functors.@leaf PyBridge.TorchFunction
Functors.@leaf PyBridge.PythonError

# An Objective's named parts are walked as a `Dict`.
Functors.functor(::Type{<:PyBridge.Named}, named) = (named.values, identity)

function Functors.functor(::Type{PyBridge.Fields}, x)
    children = x isa PyBridge.Fields ? getfield(x, :values) : x
    return children, values -> PyBridge.Fields(getfield(x, :names), values)
end

end
