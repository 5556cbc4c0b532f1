# The rules of `pybridge.JuliaOptimizer`. The state lives in torch tensors, and each update
# borrows it. A plain function is a rule; the Optimisers extension adds methods for its own.

"What a checkpoint calls `rule`."
rule_name(@nospecialize(rule)) = "function"

"The options that `rule` has values for."
own_options(@nospecialize(rule)) = Dict{String, Any}()

"The options that `rule` takes. A name that ends in `...` takes all others."
function option_names(@nospecialize(rule))
    return String[
        String(keyword)
        for method in methods(rule)
        for keyword in kwarg_decl(method)
    ]
end

is_taken(name, names::Vector{String}) = name in names || any(endswith("..."), names)

"""
How options of `rule` differ from torch's of the same name, as `(name, occasion, remark)`. The
occasion is "set", or "changed" if it shows only when the value changes between steps. It is
"unused" for a field whose name is no option, and "complex", with no name, for such a parameter.
"""
option_remarks(@nospecialize(rule)) = NTuple{3, String}[]

"Whether `rule` can take half-precision parameters as Float32."
function takes_float32(@nospecialize(rule))
    return !isempty(methods(
        rule,
        Tuple{Union{Handle{Float32}, TorchArray{Float32}}, Vararg},
    ))
end

"Whether `rule` is known to treat each element alike, whatever array it lies in."
acts_by_element(@nospecialize(rule)) = false

"Whether an update from `configured` calls `norm_ahead`, and may be rehearsed."
asks_norms_ahead(@nospecialize(update)) = false

"Whether `rule` can make a parameter's first state before its first step. See `starter`."
starts_ahead(@nospecialize(rule)) = false

"As `configured`, for a rule that `starts_ahead`: an update that only fills an empty state."
function starter end

"Why `state`, from a checkpoint, cannot be continued for a parameter like `zeros(T, size)`, or `nothing`."
state_fault(@nospecialize(rule), state::RuleState, T::Type, size::Dims) = nothing

"""
`rule` with `options`. The result is called as `update!(x, dx, state)`, where `state` is `nothing`
unless `keeps_state(update!, x, dx)`.
"""
configured(rule, options::Dict{String, Any}) = FunctionUpdate(rule, as_keywords(options))

as_keywords(given::Dict) = (; (Symbol(name) => value for (name, value) in given)...)

struct FunctionUpdate{F, K}
    rule::F
    keywords::K
end

is_formula_update(@nospecialize(update)) = update isa FunctionUpdate &&
    is_formula((update.rule, update.keywords))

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
    result === nothing || result === x || check_in_place(result, x, (dx, state))
    return nothing
end

"New weights would be lost, whether they come alone or, as from `Optimisers.update`, with others."
function check_in_place(
    @nospecialize(result),
    @nospecialize(weights),
    @nospecialize(others),
)
    arrays(root) = reachable(x -> x isa AbstractArray{<:Number}, root; inside = iscontainer)
    is_among(list) = array -> any(other -> other === array, list)
    alike = arrays(result)
    isempty(alike) && return nothing
    xs = arrays(weights)
    filter!(array -> any(x -> size(array) == size(x), xs), alike)
    (any(is_among(xs), alike) || all(is_among(arrays(others)), alike)) && return nothing
    throw(ArgumentError(
        "the rule returned a new array, which would be lost. " *
            "Update in place, as in `x .-= lr .* dx`, and return `x` or `nothing`.",
    ))
end

function check_options(@nospecialize(rule), required::Tuple, names::Vector{String})
    i = findfirst(name -> !is_taken(name, names), required)
    i === nothing && return nothing
    name, own = required[i], sort!(collect(keys(own_options(rule))))
    cure = isempty(own) ? "declare it as a keyword" : "choose among $(join(own, ", "))"
    throw(ArgumentError("the rule has no option `$name`. Leave it out, or $cure."))
end

function check_rule(@nospecialize(rule))
    if rule isa Type || rule_name(rule) == "function" && isempty(methods(rule))
        throw(ArgumentError(
            "$(describe(rule)) is not a rule. Pass a function, or an Optimisers.jl rule " *
                "with its parentheses, such as `Adam()`.",
        ))
    end
    return nothing
end

"`group` is what `Options.for_rule` in `pybridge/_optimizer/options.py` gives."
function group_update(@nospecialize(rule), group::Tuple, only_starts::Bool = false)
    given, required, _ = group
    names = option_names(rule)
    check_options(rule, required, names)
    options = Dict{String, Any}()
    for (name, value) in given
        is_taken(name, names) && (options[name] = value isa Handle ? Array(value) : value)
    end
    return only_starts ? starter(rule, options) : configured(rule, options)
end

"Whether the rule gets the negated gradient."
is_negated(group::Tuple) = last(group)::Bool
