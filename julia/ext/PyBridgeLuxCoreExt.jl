"A torch module as a Lux layer."
module PyBridgeLuxCoreExt

using LuxCore: LuxCore
using PyBridge: PyBridge, TorchFunction
using Random: AbstractRNG

struct TorchLayer <: LuxCore.AbstractLuxLayer
    f::TorchFunction
end

LuxCore.initialparameters(::AbstractRNG, layer::TorchLayer) = PyBridge.weights(layer.f)
LuxCore.initialstates(::AbstractRNG, layer::TorchLayer) = PyBridge.lux_state(layer.f)

function (layer::TorchLayer)(x, ps, st::NamedTuple; keywords...)
    return PyBridge.run_for_lux(layer.f, x, ps, st, values(keywords))
end

function PyBridge.load_weights!(layer::TorchLayer, weights)
    PyBridge.load_weights!(layer.f, weights)
    return layer
end

Base.show(io::IO, ::TorchLayer) = print(io, "TorchLayer()")

end
