"Optimisers.jl's rules under `pybridge.JuliaOptimizer`."
module PyBridgeOptimisersExt

using Optimisers: Optimisers, AbstractRule, OptimiserChain
using PyBridge: PyBridge

const TORCH_NAMES = Dict(
    :eta => "lr",
    :beta => "betas",
    :epsilon => "eps",
    :lambda => "weight_decay",
)

option_name(::AbstractRule, field::Symbol) = get(TORCH_NAMES, field, String(field))

function option_name(::Union{Optimisers.Momentum, Optimisers.Nesterov}, field::Symbol)
    return field === :rho ? "momentum" : get(TORCH_NAMES, field, String(field))
end

"Each plain field of `rule`, as `(option, field, value)`."
function settings(rule::AbstractRule)
    return [
        (option_name(rule, field), field, getfield(rule, field))
        for field in fieldnames(typeof(rule))
        if getfield(rule, field) isa Union{Real, Tuple{Vararg{Real}}}
    ]
end

settings(chain::OptimiserChain) = mapreduce(settings, vcat, chain.opts; init = [])

PyBridge.rule_name(rule::AbstractRule) = String(nameof(typeof(rule)))

function PyBridge.rule_name(chain::OptimiserChain)
    return "OptimiserChain(" * join(map(PyBridge.rule_name, chain.opts), ", ") * ")"
end

# One that the members of a chain disagree on is no option: setting it would set them all.
function PyBridge.own_options(rule::AbstractRule)
    found = settings(rule)
    agreed(name, value) = all(other -> other[1] != name || other[3] == value, found)
    return Dict{String, Any}(
        name => value
        for (name, _, value) in found
        if agreed(name, value)
    )
end

PyBridge.takes_option(rule::AbstractRule, name::String) = haskey(
    PyBridge.own_options(rule),
    name,
)

function adjusted(rule::AbstractRule, options::Dict)
    changes = Pair{Symbol, Any}[]
    for (name, field, value) in settings(rule)
        wanted = get(options, name, value)
        wanted = value isa Tuple ? Tuple(wanted) : wanted
        wanted == value || push!(changes, field => like(value, wanted))
    end
    return isempty(changes) ? rule : Optimisers.adjust(rule; changes...)
end

adjusted(chain::OptimiserChain, options::Dict) = OptimiserChain(map(
    rule -> adjusted(rule, options),
    chain.opts,
)...)

# Python has one kind of float. A value gets its Julia type back, unless that would round it.
like(example::AbstractFloat, value::Real) = oftype(example, value) == value ?
    oftype(example, value) :
    value
like(example::Tuple, value::Tuple) = map(like, example, value)
like(_, value) = value

# A state's tuples are stored flat, under paths such as "3.1". Checkpoints depend on those keys.

child(path::String, key) = isempty(path) ? string(key) : "$path.$key"
leaf_key(path::String) = isempty(path) ? "state" : path

store!(flat, path::String, value) = (flat[leaf_key(path)] = value; nothing)

function store!(flat, path::String, state::Union{Tuple, NamedTuple})
    return foreach(key -> store!(flat, child(path, key), state[key]), keys(state))
end

function restore(flat, path::String, example)
    haskey(flat, leaf_key(path)) && return like(example, flat[leaf_key(path)])
    throw(ArgumentError(
        "the optimiser's state has no entry \"$(leaf_key(path))\", so it is not in the form that " *
            "this rule's `init` gives. Load a checkpoint of the same rule, or clear the state.",
    ))
end

function restore(flat, path::String, example::Tuple)
    return ntuple(i -> restore(flat, child(path, i), example[i]), length(example))
end

function restore(flat, path::String, example::NamedTuple{names}) where {names}
    return NamedTuple{names}(map(
        key -> restore(flat, child(path, key), example[key]),
        names,
    ))
end

function PyBridge.configured(given::AbstractRule, options::Dict{String, Any})
    rule = adjusted(given, options)
    return function (x, dx, flat)
        state = if isempty(flat)
            Optimisers.init(rule, x)
        else
            restore(flat, "", Optimisers.init(rule, zeros(eltype(x), map(_ -> 1, size(x)))))
        end
        # Any type of state, since a rule may replace borrowed arrays with new ones.
        leaf = Optimisers.Leaf{typeof(rule), Any}(rule, state, false)
        _, updated = Optimisers.update!(leaf, x, dx)
        updated === x || (x .= updated) # only a `DenseArray` is updated in place
        return store!(flat, "", leaf.state)
    end
end

end
