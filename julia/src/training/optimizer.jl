# A step of `pybridge.JuliaOptimizer`: one call from Python for all of its parameters.

"What Python must know of `rule`, and its two steps and its checkpoint check."
function update_rule(@nospecialize(given), names::Tuple, role::String)
    value = julia_value(given, "the rule")
    plain, wrap = value isa NoGil ? (value.f, nogil) : (value, identity)
    role == "each" && check_rule(plain)
    rule = in_role(plain, role)
    check_options(rule, names, option_names(rule))
    # From a Julia program, Ctrl-C is Julia's. Python's side holds back Python's signals.
    step = (args...) -> disable_sigint(() -> step_all!(rule, wrap, args...))
    on_device = (args...) -> disable_sigint(() -> step_on_device!(rule, args...))
    check = (groups, states) -> checkpoint_fault(rule, groups, states)
    traits = rule_name(rule),
        rule_identity(rule),
        takes_float32(rule),
        acts_by_element(rule),
        starts_ahead(rule)
    options = own_options(rule), option_names(rule), option_remarks(rule)
    return traits, options, (step, on_device, check)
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

"What a step shares among its parameters. The lists are Python's, with an item for each."
Base.@kwdef mutable struct Step
    const staging::Object # a `Staging` of `pybridge/_optimizer/staging.py`
    const parameters::Object
    const gradients::Object
    const states::Object
    const stateful::IdDict{Type, Bool} = IdDict() # by the type of the rule's arguments
    const is_direct::Bool # whether a parameter may be borrowed with no `fetch`
    position::Int = 0 # of the parameter in hand
    entered::Int = 0 # the last that the rule was given
    done::Int = 0
    stored::Int = 0 # bytes of new state so far
    swept::Int = 0 # of those, up to the last full collection
    garbage::Int = 0 # bytes of Julia's arrays that became state, of which torch now has copies
end

"""
`groups` has the options of each group, and how many of the parameters it has. A step that
`is_part` is one of many, which cannot each afford a full collection. One that
`only_starts` makes their first state, and changes no weight.
"""
function step_all!(
    @nospecialize(rule),
    wrap,
    groups::Vector,
    staging::Object,
    only_starts::Bool,
    is_part::Bool,
)
    parameters, gradients, states, is_direct = ask(:staged_lists, staging; quiet = true)
    step = Step(; staging, parameters, gradients, states, is_direct)
    take_step! = rule isa Together ? step_together! : step_group!
    # All before the first write, so that a wrong option changes nothing.
    updates = [wrap(group_update(rule, options, only_starts)) for (options, _) in groups]
    try
        for (update!, (options, count)) in zip(updates, groups)
            negated = is_negated(options)
            with_temporaries(() -> take_step!(Ref(update!), step, count, negated))
        end
    finally
        torn = Any[step.done:(step.entered - 1)...]
        ask(:note_progress, staging, step.done, torn; quiet = true)
    end
    step.garbage + step.stored - step.swept >= MIB && collect_copied!(step, !is_part)
    return nothing
end

# The update is in a `Ref`, or it would be boxed again for each parameter.
function step_group!(update::Ref, step::Step, count::Int, negated::Bool)
    scope = current_scope()
    for _ in 1:count
        i = step.position += 1
        pair = guarded() do
            end_leases!(scope)
            negated || !step.is_direct ?
                nothing :
                borrow_briefly(step.parameters, step.gradients, i, scope)
        end
        if pair === nothing
            x, dx, dtype = fetch_staged(step, i, negated)
            task_local_storage(:PyBridge_stored, x => dtype) do
                step_one!(update[], step, x, dx)
            end
            ask(:write_staged, step.staging, i - 1; quiet = true)
        else
            step_in_place!(update, step, pair.first, pair.second, scope)
        end
        step.done = i
        step.garbage >= 8MIB && collect_copied!(step)
    end
    return nothing
end

function fetch_staged(step::Step, i::Int, negated::Bool)
    return ask(
        :fetch_staged,
        step.staging,
        i - 1,
        negated;
        receive = as_argument,
        quiet = true,
    )
end

"Only one group has parameters."
function step_together!(update::Ref, step::Step, count::Int, negated::Bool)
    count == 0 && return nothing
    fetched = [fetch_staged(step, i, negated) for i in 1:count]
    received = [RuleState(list_item(step.states, i)) for i in 1:count]
    states = map(nested_state, received)
    step.entered = count
    update[](
        AbstractArray[first.(fetched)...],
        AbstractArray[getindex.(fetched, 2)...],
        states,
    )
    changes = map(state_changes, states, received)
    # A new entry may be another parameter's old one, so all are copied before any is rounded.
    foreach(i -> store_state(step, i, received[i], changes[i]...), 1:count)
    foreach(i -> ask(:write_staged, step.staging, i - 1; quiet = true), 1:count)
    step.done = count
    return nothing
end

function step_in_place!(update::Ref, step::Step, x, dx, scope::Scope)
    try
        step_one!(update[], step, x, dx)
    finally
        secure_if_kept(x, scope)
        secure_if_kept(dx, scope)
    end
    return nothing
end

"torch's name for the type that the weights `x` are rounded to after the step."
stored_dtype(x::TorchArray) = something(x.ref.narrow, Operand(x)).storage.dtype

function stored_dtype(x::AbstractArray)
    staged, dtype = get(task_local_storage(), :PyBridge_stored, nothing => nothing)
    return staged !== nothing && mightalias(staged, x) ? dtype : torch_dtype(eltype(x))
end

keeps_state(unlocked::NoGil, x, dx) = keeps_state(unlocked.f, x, dx)

function step_one!(update!, step::Step, x, dx)
    types = Tuple{typeof(x), typeof(dx)}
    is_stateful = get!(() -> keeps_state(update!, x, dx), step.stateful, types)
    step.entered = step.position
    is_stateful || return update!(x, dx, nothing)
    received = RuleState(list_item(step.states, step.position))
    state = nested_state(received)
    update!(x, dx, state)
    return store_state(step, step.position, received, state_changes(state, received)...)
end

function store_state(step::Step, i::Int, received::RuleState, changed::RuleState, removed)
    for value in values(changed)
        # After the first step, a new array is ordinary garbage, which Julia sees for itself.
        isempty(received) &&
            value isa AbstractArray &&
            (step.garbage += length(value) * sizeof(eltype(value)))
    end
    isempty(changed) && isempty(removed) ||
        ask(:store_state, step.staging, i - 1, changed, removed; quiet = true)
    return nothing
end

"""
Free the originals of new state, or a first step would hold all of the state twice. A minor collection
misses only those that were in use during an earlier one.
"""
function collect_copied!(step::Step, is_full::Bool = step.stored >= 2step.swept + 64MIB)
    step.stored += step.garbage
    step.garbage = 0
    is_full && (step.swept = step.stored)
    guarded(() -> (drain!(); climb(is_full ? "julia_full" : "julia_minor")))
    return nothing
end
