"With both Flux and Lux loaded, a `TorchLayer` may be meant for either, so it is a layer of both."
module PyBridgeFluxLuxCoreExt

using Flux: Flux
using LuxCore: LuxCore
using PyBridge: PyBridge, TorchFunction, Untrained
using Random: AbstractRNG

struct TorchLayer{W} <: LuxCore.AbstractLuxLayer
    weights::W
    untrained::Untrained
end

TorchLayer(f::TorchFunction) = TorchLayer(PyBridge.weights(f), Untrained(f))

Flux.@layer :noexpand TorchLayer

# A Lux layer is otherwise a leaf, and Flux would train nothing.
function Flux.Functors.functor(::Type{<:TorchLayer}, x)
    return (; x.weights, x.untrained), parts -> TorchLayer(parts...)
end

LuxCore.initialparameters(::AbstractRNG, l::TorchLayer) = PyBridge.weights(l.untrained.f)
LuxCore.initialstates(::AbstractRNG, l::TorchLayer) = PyBridge.lux_state(l.untrained.f)

function (l::TorchLayer)(x, ps, st::NamedTuple; keywords...)
    return PyBridge.run_for_lux(l.untrained.f, x, ps, st, values(keywords))
end

(l::TorchLayer)(x; keywords...) = PyBridge.run_for_flux(l, x, values(keywords))
PyBridge.load_weights!(l::TorchLayer, given...) = PyBridge.load_from_flux!(l, given...)
Base.show(io::IO, ::TorchLayer) = print(io, "TorchLayer()")

end
