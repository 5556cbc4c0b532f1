"A torch module as a Flux layer."
module PyBridgeFluxExt

using Flux: Flux
using PyBridge: Untrained

Flux.trainable(::Untrained) = (;)

# Flux has checked the mode, and made it one of these, on its way down from the layer.
function Flux.testmode!(untrained::Untrained, inactive::Union{Nothing, Bool})
    untrained.active = inactive === nothing ? nothing : !inactive
    return untrained
end

end
