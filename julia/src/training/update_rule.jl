# The rules of `pybridge.JuliaOptimizer`. The state lives in torch tensors, and each update
# borrows it. A plain function is a rule; the Optimisers extension adds methods for its own.

const RuleState = Dict{String, Any}

"Options that torch's users and schedulers expect to have an effect."
const TORCH_OPTIONS = ("lr", "betas", "eps", "weight_decay", "momentum")

"What a checkpoint calls `rule`."
rule_name(@nospecialize(rule)) = "function"

"The options that `rule` has values for."
own_options(@nospecialize(rule)) = Dict{String, Any}()

function takes_option(@nospecialize(rule), name::String)
    declared = (
        String(keyword)
        for method in methods(rule)
        for keyword in Base.kwarg_decl(method)
    )
    return any(keyword -> keyword == name || endswith(keyword, "..."), declared)
end

"Whether `rule` can take half-precision parameters as Float32."
function takes_float32(@nospecialize(rule))
    return !isempty(methods(
        rule,
        Tuple{Union{Handle{Float32}, TorchArray{Float32}}, Vararg},
    ))
end

"Whether `rule` is known to treat each element alike, whatever array it lies in."
acts_by_element(@nospecialize(rule)) = false

"Why `state`, from a checkpoint, cannot be continued for a parameter like `zeros(T, size)`, or `nothing`."
state_fault(@nospecialize(rule), state::RuleState, T::Type, size::Dims) = nothing

"""
`rule` with `options`. The result is called as `update!(x, dx, state)`, where `state` is `nothing`
unless `keeps_state(update!, x, dx)`.
"""
function configured(rule, options::Dict{String, Any})
    return FunctionUpdate(rule, (; (Symbol(name) => value for (name, value) in options)...))
end

struct FunctionUpdate{F, K}
    rule::F
    keywords::K
end

function keeps_state(update::FunctionUpdate, x, dx)
    hasmethod(update.rule, Tuple{typeof(x), typeof(dx), RuleState}) && return true
    hasmethod(update.rule, Tuple{typeof(x), typeof(dx)}) && return false
    throw(ArgumentError(
        "the rule takes neither (x, dx) nor (x, dx, state), where x is a $(typeof(x)). " *
            "Give it one of those methods, for any AbstractArray.",
    ))
end

function (update::FunctionUpdate)(x, dx, state)
    result = state === nothing ?
        update.rule(x, dx; update.keywords...) :
        update.rule(x, dx, state; update.keywords...)
    result === nothing || result === x || check_in_place(result, x, dx, state)
    return nothing
end

"New weights would be lost, whether they come alone or, as from `Optimisers.update`, with others."
function check_in_place(@nospecialize(result), x, dx, state)
    alike = reachable(
        value -> value isa AbstractArray{<:Number},
        result;
        inside = iscontainer,
    )
    filter!(array -> size(array) == size(x), alike)
    known = Any[dx]
    state === nothing || append!(known, values(state))
    any(array -> array === x, alike) && return nothing
    all(array -> any(other -> other === array, known), alike) && return nothing
    throw(ArgumentError(
        "the rule returned a new array, which would be lost. " *
            "Update in place, as in `x .-= lr .* dx`, and return `x` or `nothing`.",
    ))
end

function check_option(@nospecialize(rule), name::String)
    takes_option(rule, name) && return nothing
    own = sort!(collect(keys(own_options(rule))))
    cure = isempty(own) ? "declare it as a keyword" : "choose among $(join(own, ", "))"
    throw(ArgumentError("the rule has no option `$name`. Leave it out, or $cure."))
end

function check_rule(@nospecialize(rule), names::Tuple)
    if rule isa Type || rule_name(rule) == "function" && isempty(methods(rule))
        throw(ArgumentError(
            "$(describe(rule)) is not a rule. Pass a function, or an Optimisers.jl rule " *
                "with its parentheses, such as `Adam()`.",
        ))
    end
    return foreach(name -> check_option(rule, name), names)
end

function group_update(@nospecialize(rule), group::Dict)
    options = Dict{String, Any}()
    for (name, value) in group
        name in TORCH_OPTIONS && check_option(rule, name)
        takes_option(rule, name) &&
            (options[name] = value isa Handle ? Array(value) : value)
    end
    return configured(rule, options)
end

"The entries that `update!` sets in a copy of the state `received`, and the keys that it removes."
function state_changes(
    @nospecialize(update!),
    @nospecialize(x),
    @nospecialize(dx),
    received::RuleState,
)
    state = copy(received)
    update!(x, dx, state)
    removed = Any[key for key in keys(received) if !haskey(state, key)]
    filter!(entry -> last(entry) !== get(received, first(entry), missing), state)
    foreach(entry -> check_storable(entry...), state)
    return state, removed
end

function check_storable(key::String, @nospecialize(value))
    storable = value isa AbstractArray ?
        is_tensor_eltype(eltype(value)) :
        value isa Union{Nothing, String} ||
            value isa Number && is_tensor_eltype(typeof(value))
    storable && return nothing
    throw(ArgumentError(
        "the state's entry \"$key\" is a $(typeof(value)), which a checkpoint cannot hold. " *
            "Keep numeric arrays, numbers, strings and `nothing` there, each under its own key.",
    ))
end
