# A torch module as a layer. Lux wants a supertype of its own, so its extension has a second struct
# with `FluxLayer`'s fields, which serves Flux as well.

"All of a layer that is not trained. Only Flux uses more than `f`: Lux keeps its own state."
mutable struct Untrained
    const f::TorchFunction
    const buffers::NamedTuple
    active::Union{Nothing, Bool} # `nothing` to be in training mode only under an AD
end

struct FluxLayer{W}
    weights::W
    untrained::Untrained
end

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
    lux = Base.get_extension(@__MODULE__, :PyBridgeLuxCoreExt)
    flux = Base.get_extension(@__MODULE__, :PyBridgeFluxExt)
    lux === flux === nothing &&
        throw(SetupError(
            "`TorchLayer(torch_module)` makes a layer for Lux or Flux. " *
                "Run `using Lux` or `using Flux` first.",
        ))
    f = TorchFunction(torch_module; retain_graph)
    flux === nothing && return lux.TorchLayer(nothing, Untrained(f, (;), nothing))
    active = ask(:is_training, f.runner) ? nothing : false
    untrained = Untrained(f, named_copies(f, :module_buffers), active)
    return (lux === nothing ? FluxLayer : lux.TorchLayer)(weights(f), untrained)
end

run_layer(f, weights, x; keywords...) = f(weights, x; keywords...)
run_layer(f, weights, x::Tuple; keywords...) = f(weights, x...; keywords...)
run_layer(f, weights, x::NamedTuple; keywords...) = f(
    weights;
    merge(x, values(keywords))...,
)

"The function for one call under Lux, whose state no call may change."
function on_copies(untrained::Untrained, buffers::NamedTuple, training::Bool)
    return with_state(untrained.f, map(copy, buffers), training)
end

"The function for one call under Flux. An AD's rule for this sets `under_ad`."
function in_mode((; f, buffers, active)::Untrained, under_ad::Bool = false)
    return with_state(f, buffers, something(active, under_ad))
end

function flux_weights(layer)
    layer.weights === nothing || return layer.weights
    throw(ArgumentError(
        "this TorchLayer was made for Lux, which holds its weights: pass them, as in " *
            "`layer(x, ps, st)`. For Flux, run `using Flux` before you make it.",
    ))
end

function run_for_flux(layer, x, keywords::NamedTuple)
    return run_layer(in_mode(layer.untrained), flux_weights(layer), x; keywords...)
end

function load_layer!(layer, weights = merge(flux_weights(layer), layer.untrained.buffers))
    load_weights!(layer.untrained.f, weights)
    return layer
end

(layer::FluxLayer)(x; keywords...) = run_for_flux(layer, x, values(keywords))
weights(layer::FluxLayer) = weights(layer.untrained.f)
load_weights!(layer::FluxLayer, weights...) = load_layer!(layer, weights...)
Base.show(io::IO, ::FluxLayer) = print(io, "TorchLayer()")

# Copies share the module, which no layer changes.
function Base.deepcopy_internal(x::Untrained, copies::IdDict)
    copy() = Untrained(x.f, Base.deepcopy_internal(x.buffers, copies), x.active)
    return get!(copy, copies, x)::Untrained
end
