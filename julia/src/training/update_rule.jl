# Julia's side of `pybridge.JuliaOptimizer`. The state lives in torch tensors, and each update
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

"The function `(x, dx, state)` that updates `x` and `state` by `rule` with `options`."
function configured(rule, options::Dict{String, Any})
    keywords = (; (Symbol(name) => value for (name, value) in options)...)
    return function (x, dx, state)
        args = applicable(rule, x, dx, state) ? (x, dx, state) : (x, dx)
        applicable(rule, args...) ||
            throw(ArgumentError(
                "the rule takes neither (x, dx) nor (x, dx, state), where x is a $(typeof(x)). " *
                    "Give it one of those methods, for any AbstractArray.",
            ))
        result = rule(args...; keywords...)
        isnew = result isa AbstractArray &&
            size(result) == size(x) &&
            !any(known -> known === result, (x, dx, values(state)...))
        isnew &&
            throw(ArgumentError(
                "the rule returned a new array, which would be lost. " *
                    "Update in place, as in `x .-= lr .* dx`, and return `x` or `nothing`.",
            ))
        return nothing
    end
end

function check_option(@nospecialize(rule), name::String)
    takes_option(rule, name) && return nothing
    own = sort!(collect(keys(own_options(rule))))
    cure = isempty(own) ? "declare it as a keyword" : "choose among $(join(own, ", "))"
    throw(ArgumentError("the rule has no option `$name`. Leave it out, or $cure."))
end

"The name of `rule`, its options, and a function from a parameter group to its update."
function update_rule(@nospecialize(given), names::Tuple)
    rule = julia_value(given, "the rule")
    if rule isa Type || rule_name(rule) == "function" && isempty(methods(rule))
        throw(ArgumentError(
            "$(describe(rule)) is not a rule. Pass a function, or an Optimisers.jl rule " *
                "with its parentheses, such as `Adam()`.",
        ))
    end
    foreach(name -> check_option(rule, name), names)
    return rule_name(rule), own_options(rule), group -> group_update(rule, group)
end

function group_update(@nospecialize(rule), group::Dict)
    options = Dict{String, Any}()
    for (name, value) in group
        name in TORCH_OPTIONS && check_option(rule, name)
        takes_option(rule, name) &&
            (options[name] = value isa Handle ? Array(value) : value)
    end
    update! = configured(rule, options)
    return (x, dx, state) -> state_changes(update!, x, dx, state)
end

"Run `update!`, and list the entries of the state that it set, and those that it removed."
function state_changes(update!, x, dx, received::Dict)
    state = RuleState(received)
    update!(x, dx, state)
    changed = Any[
        (key, value)
        for (key, value) in state
        if value !== get(received, key, missing)
    ]
    for (key, value) in changed
        isstorable(value) ||
            throw(ArgumentError(
                "the state's entry \"$key\" is a $(typeof(value)), which a checkpoint cannot hold. " *
                    "Keep numeric arrays, numbers, strings and `nothing` there, each under its own key.",
            ))
    end
    return changed, Any[key for key in keys(received) if !haskey(state, key)]
end

function isstorable(@nospecialize(value))
    value isa AbstractArray && return is_tensor_eltype(eltype(value))
    return value isa Union{Nothing, String} ||
        value isa Real && is_tensor_eltype(typeof(value))
end
