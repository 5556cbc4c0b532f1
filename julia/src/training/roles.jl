# Functions that are called in another way than `rule(x, dx, state)`.

"`rule(xs, dxs, states, shared; options...)`, which is called once for each group."
struct Together{F}
    rule::F
end

"`rule(x, state; training, options...)`, which is called at a change of mode."
struct Switch{F}
    rule::F
end

"`rule` in the role that `pybridge/_optimizer/stepper.py` names."
function in_role(@nospecialize(rule), role::String)
    role == "each" && return rule
    count, form = role == "together" ?
        (
            4,
            "with together=True, the rule must be a function `(xs, dxs, states, shared; options...)`",
        ) :
        (2, "the switch must be a function `(x, state; training, options...)`")
    fits = rule_name(rule) == "function" &&
        !(rule isa Type) &&
        !isempty(methods(rule, NTuple{count, Any})) &&
        (role == "together" || is_taken("training", option_names(rule)))
    fits || throw(ArgumentError("$form, and $(describe(rule)) is not."))
    return role == "together" ? Together(rule) : Switch(rule)
end

const Role = Union{Together, Switch}

rule_identity(role::Role) = rule_identity(role.rule)
option_names(role::Role) = option_names(role.rule)
takes_float32(::Together) = true
takes_float32(switch::Switch) = takes_float32(switch.rule)

configured(role::Role, options::Dict{String, Any}) = RoleUpdate(role, as_keywords(options))

struct RoleUpdate{R, K}
    role::R
    keywords::K
end

keeps_state(::RoleUpdate, x, dx) = true

function (update::RoleUpdate{<:Switch})(x, _, state)
    return check_in_place(update.role.rule(x, state; update.keywords...), x, state)
end

"The last of each list is that of an empty parameter, whose state is the shared one."
function (update::RoleUpdate{<:Together})(xs::Vector, dxs::Vector, states::Vector)
    lists = map(list -> list[1:(end - 1)], (xs, dxs, states))
    result = update.role.rule(lists..., last(states); update.keywords...)
    return check_in_place(result, xs, (dxs, states))
end
