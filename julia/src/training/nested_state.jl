# A rule's state, which may nest tuples and vectors, as the flat dict that crosses to Python.
# `pybridge/_optimizer/nesting.py` describes that form.

const RuleState = Dict{String, Any}

const JOINT = '\0'
const RESERVED = "pybridge:"

"The state that the rule gets. It is a copy, so that `state_changes` can compare."
function nested_state(flat::RuleState)
    any(is_container, values(flat)) || return copy(flat)
    return RuleState(key => nested_value(flat, key) for key in keys(flat) if JOINT ∉ key)
end

is_container(@nospecialize(value)) = value isa String && startswith(value, JOINT)

function nested_value(flat::RuleState, key::String)
    value = get(flat, key, nothing)
    is_container(value) || return value
    _, kind, names... = split(value::String, JOINT)
    items = Any[nested_value(flat, key * JOINT * name) for name in names]
    kind == "vector" && return items
    return kind == "tuple" ? Tuple(items) : NamedTuple{Tuple(Symbol.(names))}(Tuple(items))
end

function is_nesting(@nospecialize(value))
    return value isa Union{Tuple, NamedTuple} ||
        value isa Vector && !is_tensor_eltype(eltype(value))
end

"The flat entries in which `state` differs from the one `received`, and the keys that it lacks."
function state_changes(state::RuleState, received::RuleState)
    changed, inner = RuleState(), RuleState() # the second has the items of containers
    for (key, value) in state
        value === get(received, key, missing) && continue
        (JOINT in key || startswith(key, RESERVED)) && refuse_key(key)
        flatten!(changed, inner, received, key, value, 0)
    end
    is_gone(key) = !haskey(state, key) && !haskey(inner, key)
    return changed, Any[key for key in keys(received) if is_gone(key)]
end

function flatten!(changed, inner, received, key::String, @nospecialize(value), depth::Int)
    if is_nesting(value)
        is_named = value isa NamedTuple
        names = is_named ? String[String.(keys(value))...] : string.(0:(length(value) - 1))
        for (name, item) in zip(names, value)
            flatten!(changed, inner, received, key * JOINT * name, item, deeper(depth))
        end
        kind = is_named ? "named" : value isa Tuple ? "tuple" : "vector"
        value = join(["", kind, names...], JOINT)
    else
        check_storable(key, value)
    end
    depth > 0 && (inner[key] = value)
    value === get(received, key, missing) || (changed[key] = plain_number(value))
    return nothing
end

"A real number of a type that Python lacks, such as BFloat16, would be opaque in a checkpoint."
plain_number(@nospecialize(value)) = value
plain_number(value::Real) = value isa Union{Integer, IEEEFloat} ? value : Float64(value)
plain_number(values::Tuple) = map(plain_number, values)

function check_storable(key::String, @nospecialize(value))
    storable = value isa AbstractArray ?
        is_tensor_eltype(eltype(value)) :
        value isa Union{Nothing, String} && !is_container(value) ||
            value isa Number && is_tensor_eltype(typeof(value))
    storable && return nothing
    name = first(eachsplit(key, JOINT))
    throw(ArgumentError(
        "the state's entry \"$name\" $(name == key ? "is" : "holds") a $(typeof(value)), which a " *
            "checkpoint cannot hold. Keep numeric arrays, numbers, strings and `nothing` there, " *
            "and tuples and vectors of those.",
    ))
end

function refuse_key(key::String)
    throw(ArgumentError(
        "the state's key $(repr(key)) is of a form that pybridge keeps for its own. " *
            "Choose one with no NUL, that does not start with \"$RESERVED\".",
    ))
end
