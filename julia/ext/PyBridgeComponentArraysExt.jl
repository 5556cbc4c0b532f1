"A `ComponentVector` as a torch module's weights, and as memory to lend."
module PyBridgeComponentArraysExt

using ComponentArrays: ComponentArray, ComponentVector, getdata
using PyBridge: PyBridge, TorchFunction

# One with none of the module's names is an input like any other vector.
function PyBridge.are_weights(f::TorchFunction, x::ComponentVector)
    return f.names !== nothing && any(in(f.names), keys(x))
end

function PyBridge.by_name(weights::ComponentVector)
    return Pair{Symbol, Any}[name => getproperty(weights, name) for name in keys(weights)]
end

function PyBridge.weights_gradient(weights::ComponentVector, parts::Vector)
    gradient = zero(weights)
    for (name, part) in zip(keys(weights), parts)
        part === nothing || setproperty!(gradient, name, part)
    end
    return gradient
end

PyBridge.memory_root(A::ComponentArray) = PyBridge.memory_root(getdata(A))

end
