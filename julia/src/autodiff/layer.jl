# A torch module as a layer. Its type is an extension's: Lux asks for a supertype, whose instances Flux
# does not look into, so there is one type for each package and one for both.

"""
    PyBridge.TorchLayer(torch_module; retain_graph = false)

A layer for Lux or for Flux that runs a torch module. Load either first.

    layer(x, ps, st; keywords...)   # Lux
    layer(x; keywords...)           # Flux

A tuple `x` is the module's arguments, and a NamedTuple is its keywords. The parameters start as copies of
the module's trainable ones, and the buffers as copies too. The module itself does not change: see
[`load_weights!`](@ref) and [`TorchFunction`](@ref).
"""
function TorchLayer(torch_module; retain_graph::Bool = false)
    for name in (:PyBridgeFluxLuxCoreExt, :PyBridgeFluxExt, :PyBridgeLuxCoreExt)
        extension = Base.get_extension(@__MODULE__, name)
        extension === nothing && continue
        return extension.TorchLayer(TorchFunction(torch_module; retain_graph))
    end
    throw(SetupError(
        "`TorchLayer(torch_module)` makes a layer for Lux or Flux. " *
            "Run `using Lux` or `using Flux` first.",
    ))
end

run_layer(f, weights, x, keywords) = f(weights, x; keywords...)
run_layer(f, weights, x::Tuple, keywords) = f(weights, x...; keywords...)
run_layer(f, weights, x::NamedTuple, keywords) = f(weights; merge(x, keywords)...)

# Lux, which holds the weights and the state

function lux_state(f::TorchFunction)
    training = Val(ask(:is_training, f.runner))
    return (; buffers = named_copies(f, :module_buffers), training)
end

"`f` for one call, which must leave the state that it was given as it was."
function on_copies(f::TorchFunction, st::NamedTuple)
    return with_state(f, map(copy, st.buffers), st.training === Val(true))
end

function run_for_lux(given::TorchFunction, x, ps, st::NamedTuple, keywords::NamedTuple)
    f = on_copies(given, st)
    return run_layer(f, lux_weights(f, ps), x, keywords), (; f.buffers, st.training)
end

function lux_weights(f::TorchFunction, ps)
    are_weights(f, ps) && return ps
    isempty(ps) && return (;) # a ComponentVector has a bare view for a layer with none
    throw(ArgumentError(
        "a TorchLayer's parameters must be a NamedTuple, as from `Lux.setup`, or a " *
            "ComponentVector of one. For a flat vector, rebuild them with `Optimisers.destructure`.",
    ))
end

# Flux, whose layer has the fields `weights` and `untrained`

mutable struct Untrained
    const f::TorchFunction
    const buffers::NamedTuple
    active::Union{Nothing, Bool} # `nothing` to be in training mode only under an AD
end

function Untrained(f::TorchFunction)
    active = ask(:is_training, f.runner) ? nothing : false
    return Untrained(f, named_copies(f, :module_buffers), active)
end

# Copies share the module, which no layer changes.
function Base.deepcopy_internal(x::Untrained, copies::IdDict)
    copy() = Untrained(x.f, Base.deepcopy_internal(x.buffers, copies), x.active)
    return get!(copy, copies, x)::Untrained
end

"The function for one call. An AD's rule for this sets `under_ad`."
function in_mode((; f, buffers, active)::Untrained, under_ad::Bool = false)
    return with_state(f, buffers, something(active, under_ad))
end

function run_for_flux(layer, x, keywords::NamedTuple)
    # Not by `getproperty`, which on a Lux layer has no gradient.
    f, weights = in_mode(getfield(layer, :untrained)), getfield(layer, :weights)
    return run_layer(f, weights, x, keywords)
end

function load_from_flux!(layer, weights = merge(layer.weights, layer.untrained.buffers))
    load_weights!(layer.untrained.f, weights)
    return layer
end
