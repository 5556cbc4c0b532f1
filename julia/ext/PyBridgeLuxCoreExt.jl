"A torch module as a Lux layer."
module PyBridgeLuxCoreExt

using LuxCore: LuxCore
using PyBridge: PyBridge
using Random: AbstractRNG

struct TorchLayer{W} <: LuxCore.AbstractLuxLayer
    weights::W # Flux's, if that was loaded
    untrained::PyBridge.Untrained
end

LuxCore.initialparameters(::AbstractRNG, layer::TorchLayer) = PyBridge.weights(layer)

function LuxCore.initialstates(::AbstractRNG, layer::TorchLayer)
    (; f) = layer.untrained
    training = Val(PyBridge.ask(:is_training, f.runner))
    return (; buffers = PyBridge.named_copies(f, :module_buffers), training)
end

function (layer::TorchLayer)(x, ps, st::NamedTuple; keywords...)
    f = PyBridge.on_copies(layer.untrained, st.buffers, st.training === Val(true))
    y = PyBridge.run_layer(f, as_weights(f, ps), x; keywords...)
    return y, (; f.buffers, st.training)
end

function as_weights(f, ps)
    PyBridge.are_weights(f, ps) && return ps
    isempty(ps) && return (;) # a ComponentVector has a bare view for a layer with none
    throw(ArgumentError(
        "a TorchLayer's parameters must be a NamedTuple, as from `Lux.setup`, or a " *
            "ComponentVector of one. For a flat vector, rebuild them with `Optimisers.destructure`.",
    ))
end

(layer::TorchLayer)(x; keywords...) = PyBridge.run_for_flux(layer, x, values(keywords))
PyBridge.weights(layer::TorchLayer) = PyBridge.weights(layer.untrained.f)
PyBridge.load_weights!(layer::TorchLayer, weights...) = PyBridge.load_layer!(
    layer,
    weights...,
)

Base.show(io::IO, ::TorchLayer) = print(io, "TorchLayer()")

end
