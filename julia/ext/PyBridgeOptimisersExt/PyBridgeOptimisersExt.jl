"Optimisers.jl's rules under `pybridge.JuliaOptimizer`, and on an `Objective`'s vectors."
module PyBridgeOptimisersExt

using Optimisers: Optimisers, AbstractRule, OptimiserChain
using PyBridge: PyBridge, Broadcasted, TorchArray

PyBridge.rule_name(rule::AbstractRule) = String(nameof(typeof(rule)))

function PyBridge.rule_name(chain::OptimiserChain)
    return "OptimiserChain(" * join(map(PyBridge.rule_name, chain.opts), ", ") * ")"
end

function PyBridge.rule_identity(rule::AbstractRule)
    inner = [
        PyBridge.rule_identity(member)
        for (_, held) in inner_fields(rule)
        for member in (held isa AbstractRule ? (held,) : held)
    ]
    return string(nameof(typeof(rule)), isempty(inner) ? "" : "($(join(inner, ", ")))")
end

# Python has one kind of float. A value gets its Julia type back, unless that would round it.
like(example::AbstractFloat, value::Real) = oftype(example, value) == value ?
    oftype(example, value) :
    value
like(example::PyBridge.BitInteger, value::Integer) = value % typeof(example) == value ?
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

# MixedPrecision's copy of an array with no axes would be a number, which no rule takes.
for_rule(rule, x) = x
for_rule(::Optimisers.MixedPrecision, x::AbstractArray{<:Any, 0}) = reshape(x, 1)

"A rule's state for a tiny array like `x`, which shows its form."
example_state(rule, x) = Optimisers.init(rule, zeros(eltype(x), map(_ -> 1, size(x))))

PyBridge.takes_float32(::AbstractRule) = true

function PyBridge.state_fault(
    rule::AbstractRule,
    sizes::PyBridge.RuleState,
    T::Type,
    size::Dims,
)
    ordinary = all(value -> !(value isa Tuple) || value == size, values(sizes))
    expected = PyBridge.RuleState()
    store!(
        expected,
        "",
        Optimisers.init(
            rule,
            for_rule(rule, zeros(T, ordinary ? map(_ -> 1, size) : size)),
        ),
    )
    for (key, example) in expected
        haskey(sizes, key) || return "the state has no entry \"$key\""
        found = sizes[key]
        fits = example isa AbstractArray{<:Number} ?
            found isa Tuple &&
                (ordinary || isempty(example) || found == Base.size(example)) :
            !(example isa Number) || found isa Union{Number, Tuple}
        fits || return "the state's entry \"$key\" is of another shape or type"
    end
    return nothing
end

struct RuleUpdate{R}
    rule::R
end

function PyBridge.configured(given::AbstractRule, options::Dict{String, Any})
    return RuleUpdate(adjusted(given, options))
end

PyBridge.keeps_state(update::RuleUpdate, x, dx) = !(update.rule isa Optimisers.Descent)

struct RuleStart{R}
    rule::R
end

PyBridge.starts_ahead(rule::AbstractRule) = !(rule isa Optimisers.Descent)
PyBridge.starter(given::AbstractRule, options::Dict) = RuleStart(adjusted(given, options))
PyBridge.keeps_state(::RuleStart, x, dx) = true

function (start::RuleStart)(x, _, flat)
    return store!(flat, "", Optimisers.init(start.rule, for_rule(start.rule, x)))
end

function (update::RuleUpdate)(x, dx, flat)
    (; rule) = update
    x, dx = for_rule(rule, x), for_rule(rule, dx)
    is_new = flat === nothing || isempty(flat)
    state = is_new ? Optimisers.init(rule, x) : restore(flat, "", example_state(rule, x))
    x isa TorchsMemory || take_in_writes!(rule, state, x) # a GPU package's own array
    state = applied!(rule, state, x, dx)
    flat === nothing || store!(flat, "", state)
    return nothing
end

"Take a step on `x`, and return the new state."
function applied!(rule, state, x, dx...)
    new_state, change = Optimisers.apply!(rule, state, x, dx...)
    change isa Optimisers.Zero || (x .= x .- change)
    return x isa TorchArray ? in_old_arrays(state, new_state, (x, dx)) : new_state
end

include("options.jl")
include("remarks.jl")
include("handles.jl")
include("torch_arrays.jl")
include("clip_norm.jl")
include("mixed_precision.jl")

end
