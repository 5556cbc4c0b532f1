"A torch module as a Lux layer."
module PyBridgeLuxCoreExt

using LuxCore: LuxCore
using PyBridge: PyBridge, TorchFunction
using Random: AbstractRNG

struct TorchLayer <: LuxCore.AbstractLuxLayer
    f::TorchFunction
end

PyBridge.TorchLayer(torch_module; kwargs...) = TorchLayer(TorchFunction(
    torch_module;
    kwargs...,
))

LuxCore.initialparameters(::AbstractRNG, layer::TorchLayer) = PyBridge.weights(layer.f)

function LuxCore.initialstates(::AbstractRNG, layer::TorchLayer)
    training = PyBridge.ask(:is_training, layer.f.runner)
    return (; buffers = PyBridge.named_copies(layer.f, :module_buffers), training = Val(
        training,
    ))
end

function (layer::TorchLayer)(x, ps, st::NamedTuple)
    ps isa NamedTuple ||
        throw(ArgumentError(
            "a TorchLayer's parameters must be a NamedTuple, as from `Lux.setup`. " *
                "For a flat vector, rebuild them with `Optimisers.destructure`.",
        ))
    f = PyBridge.with_state(layer.f, st.buffers, st.training === Val(true))
    y = x isa Tuple ? f(ps, x...) : f(ps, x)
    return y, (; f.buffers, st.training)
end

function PyBridge.load_weights!(layer::TorchLayer, weights::NamedTuple)
    PyBridge.load_weights!(layer.f, weights)
    return layer
end

Base.show(io::IO, ::TorchLayer) = print(io, "TorchLayer()")

end
