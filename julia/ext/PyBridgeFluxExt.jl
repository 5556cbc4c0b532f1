"A torch module as a Flux layer."
module PyBridgeFluxExt

using Flux: Flux
using PyBridge: PyBridge, TorchFunction, Untrained

struct TorchLayer{W}
    weights::W
    untrained::Untrained
end

TorchLayer(f::TorchFunction) = TorchLayer(PyBridge.weights(f), Untrained(f))

Flux.@layer :noexpand TorchLayer

(layer::TorchLayer)(x; keywords...) = PyBridge.run_for_flux(layer, x, values(keywords))
PyBridge.load_weights!(layer::TorchLayer, given...) = PyBridge.load_from_flux!(
    layer,
    given...,
)
Base.show(io::IO, ::TorchLayer) = print(io, "TorchLayer()")

Flux.trainable(::Untrained) = (;)

# Flux has checked the mode, and made it one of these, on its way down from the layer.
function Flux.testmode!(untrained::Untrained, inactive::Union{Nothing, Bool})
    untrained.active = inactive === nothing ? nothing : !inactive
    return untrained
end

end
