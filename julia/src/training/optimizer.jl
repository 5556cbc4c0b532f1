# A step of `pybridge.JuliaOptimizer`: one call from Python for all of its parameters.

"The name of `rule`, its options, whether it takes Float32, and its step and checkpoint check."
function update_rule(@nospecialize(given), names::Tuple)
    rule = checked_rule(given, names)
    step = TakesObjects((args...) -> step_all!(rule, args...), identity)
    check = (groups, states) -> checkpoint_fault(rule, groups, states)
    return rule_name(rule), own_options(rule), takes_float32(rule), step, check
end

"`states` has a `(state, is_complex, torch's shape)` for each parameter. Arrays come as their shapes."
function checkpoint_fault(@nospecialize(rule), groups::Vector, states::Vector)
    foreach(group -> group_update(rule, group), groups)
    for (position, (state, is_complex, shape)) in enumerate(states)
        sizes = RuleState(
            key => value isa Tuple ? reverse(value) : value
            for (key, value) in state
        )
        T = is_complex ? ComplexF32 : Float32
        fault = isempty(state) ? nothing : state_fault(rule, sizes, T, reverse(shape))
        fault === nothing || return "for parameter $(position - 1), $fault"
    end
    return nothing
end

"What a step shares among its parameters."
mutable struct Step
    const staging::PyPtr # a `Staging` of `pybridge/_optimizer/staging.py`
    const stateful::IdDict{
        Type,
        Bool,
    }            # whether the rule keeps state, by the type of its arguments
    state::PyPtr # of the parameter in hand
    stored::Int  # bytes of new state so far
    garbage::Int # bytes of Julia's arrays that became state, of which torch now has copies
end

const MIB = 2^20

"`groups` is a list of `(options, parameters, their states)`."
function step_all!(@nospecialize(rule), groups::Object, staging::Object)
    step = Step(lease_of(staging).object, IdDict{Type, Bool}(), NULL, 0, 0)
    GC.@preserve groups staging begin
        # All before the first write, so that a wrong option changes nothing.
        work = map_items(lease_of(groups).object) do group
            group_update(rule, as_argument(item(group, 1))), item(group, 2), item(group, 3)
        end
        for (update!, parameters, states) in work
            with_temporaries(() -> step_group!(Ref(update!), step, parameters, states))
        end
    end
    step.garbage >= MIB && collect_copied!(step)
    return nothing
end

# The update is in a `Ref`, or it would be boxed again for each parameter.
function step_group!(update::Ref, step::Step, parameters::PyPtr, states::PyPtr)
    api = torch_exchange_api()::Union{Nothing, DLPack.DLPackExchangeAPI}
    scope = current_scope()
    for i in 1:CPython.PyTuple_Size(parameters)
        parameter, step.state = item(parameters, i), item(states, i)
        api !== nothing && step_in_place!(update, step, api, parameter, scope) ||
            step_staged!(update, step, parameter)
        disable_sigint(() -> end_leases!(scope))
        step.garbage >= max(16MIB, step.stored ÷ 4) && collect_copied!(step)
    end
    return nothing
end

"Update `parameter` if it and its gradient are packed arrays of one ordinary type, and say whether."
function step_in_place!(update::Ref, step::Step, api, parameter::PyPtr, scope::Scope)
    gradient = identity_of(checked(CPython.PyObject_GetAttr(parameter, TORCH[].grad)))
    x = brief_lease(api, parameter, scope)
    dx = x === nothing ? nothing : brief_lease(api, gradient, scope)
    dx !== nothing && x.nbytes == dx.nbytes || return false
    wrapper = brief_wrapper(x)
    wrapper === brief_wrapper(dx) || return false
    step_briefly!(wrapper, update, step, x, dx)
    return true
end

function step_briefly!(
    wrapper::Wrapper,
    update::Ref,
    step::Step,
    x_lease::Lease,
    dx_lease::Lease,
)
    scope = x_lease.scope
    x, dx = brief_handle(wrapper, x_lease), brief_handle(wrapper, dx_lease)
    try
        step_one!(update[], step, x, dx)
    finally
        secure_if_kept(x, scope)
        secure_if_kept(dx, scope)
    end
    return nothing
end

function call_staging(step::Step, name::Symbol, args...)
    return uninterrupted() do
        consume(attribute(step.staging, name)) do method
            fenced(() -> consume(as_argument, call(method, args; copying = true)))
        end
    end
end

function step_staged!(update::Ref, step::Step, parameter::PyPtr)
    x, dx = call_staging(step, :fetch, parameter, step.state)::Tuple
    step_one!(update[], step, x, dx)
    call_staging(step, :write_back, parameter)
    return nothing
end

function step_one!(update!, step::Step, x, dx)
    types = Tuple{typeof(x), typeof(dx)}
    get!(() -> keeps_state(update!, x, dx), step.stateful, types) ||
        return update!(x, dx, nothing)
    received = read_state(step.state)
    state = copy(received)
    update!(x, dx, state)
    return store_changes!(step, received, state)
end

read_state(stored::PyPtr) = RuleState(map_pairs(as_string, as_argument, stored))

function store_changes!(step::Step, received::RuleState, state::RuleState)
    stored = step.state
    changed = Pair{String, Any}[
        entry
        for entry in state
        if last(entry) !== get(received, first(entry), missing)
    ]
    foreach(entry -> check_storable(entry...), changed)
    for key in keys(received)
        haskey(state, key) ||
            consume(name -> checked(CPython.PyDict_DelItem(stored, name)), to_python(key))
    end
    for (key, value) in changed
        if value isa AbstractArray
            call_staging(step, :store, stored, key, value)
            # After the first step, a new array is ordinary garbage, which Julia sees for itself.
            step.garbage += isempty(received) * length(value) * sizeof(eltype(value))
        else
            consume(new_tuple(Any[key, value], Outbound())) do entry
                checked(CPython.PyDict_SetItem(stored, item(entry, 1), item(entry, 2)))
            end
        end
    end
    return nothing
end

"Free the originals of new state, or a first step would hold all of the state twice."
function collect_copied!(step::Step)
    step.stored += step.garbage
    step.garbage = 0
    drain!()
    climb("julia_full")
    return nothing
end
