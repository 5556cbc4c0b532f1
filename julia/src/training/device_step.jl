# A step of `pybridge.JuliaOptimizer` on `TorchArray`s. Every parameter is traced, and new state is
# allocated, before any is written. Only a rule that needs its own results makes writes land sooner.

"How far a step has got. A unit is one parameter, or a bundle of them."
Base.@kwdef mutable struct DeviceStep
    const resident::Object # a `Resident` of `pybridge/_optimizer/resident.py`
    const widens::Bool
    const is_compact::Bool # whether `state_bits` is set
    const is_trial::Bool # of a formula on bundles, which is given up unless it allocates nothing
    const stateful::IdDict{Type, Bool} = IdDict() # by the type of the rule's arguments
    const inputs::Vector{Vector{
        Storage,
    }} = [] # each unit's weights and state, once it has begun
    const unreserved::Vector{Pair{
        Int,
        RuleState,
    }} = [] # new arrays that torch has no room for yet
    done::Int = 0
    is_traced::Bool = false
end

"`groups` has the options of each group, and how many of the parameters of `resident` it has."
function step_on_device!(
    @nospecialize(rule),
    groups::Vector,
    resident::Object,
    only_starts::Bool,
)
    updates = Any[group_update(rule, options, only_starts) for (options, _) in groups]
    negated = Bool[is_negated(options) && !only_starts for (options, _) in groups]
    function attempt(; bundles::Bool, is_trial::Bool)
        # A formula may ask for `ndims`, and a rule that acts by element never does.
        is_compact, counts = ask(:form_units, resident, bundles, is_trial; own = true)
        units = [updates[i] => negated[i] for i in eachindex(groups) for _ in 1:counts[i]]
        return step_units!(
            DeviceStep(; resident, widens = takes_float32(rule), is_compact, is_trial),
            units,
        )
    end
    is_many = !only_starts && sum(last, groups) > 1
    is_many &&
        all(is_formula_update, updates) &&
        attempt(; bundles = true, is_trial = true) &&
        return nothing
    attempt(; bundles = !only_starts && acts_by_element(rule), is_trial = false)
    return nothing
end

"Each of `units` is an update, and whether it negates the gradient. Say whether the step was made."
function step_units!(step::DeviceStep, units::Vector)
    function trace_all!(step, backlog)
        if !isempty(units) && first(first(units)) isa RoleUpdate{<:Together}
            trace_together!(first(units)..., step, backlog, length(units))
        else
            for (update!, negated) in units
                trace_one!(update!, negated, step, backlog)
                drop_landed!(backlog)
            end
        end
        step.is_trial && forbid_allocation!(step, backlog)
        return step.is_traced = true
    end
    function take_step()
        return postponing() do backlog
            backlog.before_landing = () -> prepare_landing(step, backlog)
            trace_all!(step, backlog)
        end
    end
    rehearse(backlog) = trace_all!(
        DeviceStep(; step.resident, step.widens, step.is_compact, step.is_trial),
        backlog,
    )
    try
        with_temporaries() do
            all(asks_norms_ahead ∘ first, units) ?
                with_norms_ahead(take_step, rehearse) :
                take_step()
        end
    catch err
        is_given_up = step.is_trial && !step.is_traced && !(err isa InterruptException)
        is_given_up ? (return false) : rethrow()
    finally
        is_torn(i) = any(storage -> storage.written, step.inputs[i])
        torn = Any[i - 1 for i in (step.done + 1):length(step.inputs) if is_torn(i)]
        ask(:note_progress, step.resident, step.done, torn; quiet = true)
    end
    return true
end

"An array of a bundle's size would take more memory than one of each parameter's in turn."
function forbid_allocation!(step::DeviceStep, backlog::Backlog)
    isempty(step.unreserved) || error("the formula has new state")
    foreach(drop!, backlog.made) # It has nowhere else to keep them.
    empty!(backlog.made)
    peak_bytes(backlog) == 0 || error("the formula needs a temporary")
    return nothing
end

function prepare_landing(step::DeviceStep, backlog::Backlog)
    step.is_trial && !step.is_traced && error("the formula needs its own results")
    for (unit, changed) in step.unreserved
        ask(:reserve_state, step.resident, unit, changed, owned_outright(changed))
    end
    empty!(step.unreserved)
    if step.is_traced
        ask(:check_room, step.resident, peak_bytes(backlog))
    elseif any(values(step.stateful))
        ask(:back_up, step.resident, length(step.inputs))
    end
    return nothing
end

as_results(list) = map_items(as_result, list)

"What a rule is called on. `received` is the flat state."
struct Unit
    number::Int
    x::TorchArray
    dx::TorchArray
    received::RuleState
end

"Kernels join only within one `owner`, or a group's would make a new program for each count."
function begin_unit!(step::DeviceStep, negated::Bool, owner::Int = 0)
    number = length(step.inputs)
    items = ask(
        :outlines,
        step.resident,
        number;
        receive = as_results,
        landing = true,
    )::Vector{Any}
    function array(wide)
        a = from_outline(ntuple(_ -> popfirst!(items), 4)..., wide)
        storage_of(a).owner = owner
        return keep_wide!(a)
    end
    x, dx, received = array(step.widens), array(step.widens), RuleState()
    inputs = last(push!(step.inputs, [storage_of(x)]))
    while !isempty(items)
        key, is_array = popfirst!(items), popfirst!(items)
        received[key] = is_array ? array(false) : popfirst!(items)
        is_array && push!(inputs, storage_of(received[key]))
    end
    return Unit(number, x, negated ? similar(dx) .= .-dx : dx, received)
end

function discard!(unit::Unit)
    discard!(unit.x)
    discard!(unit.dx)
    return foreach(value -> value isa TorchArray && discard!(value), values(unit.received))
end

# Not inlined, so that no array of the rule's stays on the stack.
@noinline function trace_one!(
    @nospecialize(update!),
    negated::Bool,
    step::DeviceStep,
    backlog::Backlog,
)
    unit = begin_unit!(step, negated)
    (; x, dx) = unit
    try
        is_stateful = get!(() -> keeps_state(update!, x, dx), step.stateful, typeof(x))
        state = nested_state(unit.received)
        update!(x, dx, is_stateful ? state : nothing)
        end_unit!(step, backlog, unit, changes_of(unit, state)...)
    finally
        discard!(unit)
    end
    return nothing
end

@noinline function trace_together!(
    @nospecialize(update!),
    negated::Bool,
    step::DeviceStep,
    backlog::Backlog,
    count::Int,
)
    units = Unit[begin_unit!(step, negated, owner) for owner in 1:count]
    step.stateful[Together] = true
    try
        states = [nested_state(unit.received) for unit in units]
        update!(
            AbstractArray[u.x for u in units],
            AbstractArray[u.dx for u in units],
            states,
        )
        for (unit, changes) in zip(units, map(changes_of, units, states))
            end_unit!(step, backlog, unit, changes...)
        end
    finally
        foreach(discard!, units)
    end
    return nothing
end

function changes_of(unit::Unit, state::RuleState)
    changed, removed = state_changes(state, unit.received)
    map!(for_storing, values(changed))
    return changed, removed
end

function end_unit!(
    step::DeviceStep,
    backlog::Backlog,
    unit::Unit,
    changed::RuleState,
    removed::Vector{Any},
)
    write_back!(unit.x)
    for (key, value) in unit.received
        value isa TorchArray && !haskey(changed, key) && key ∉ removed && write_back!(value)
    end
    number, is_new = unit.number, false
    for (key, value) in (step.is_compact ? collect(changed) : ())
        value isa Operand && value.eltype <: AbstractFloat || continue
        if store_in_place!(get(unit.received, key, nothing), value)
            delete!(changed, key)
        elseif store_anew!(step, unit, key, value)
            delete!(changed, key)
            is_new, backlog.worth_collecting = true, MIB ÷ 16
        end
    end
    any(value -> value isa Union{Operand, Array}, values(changed)) &&
        push!(step.unreserved, number => changed)
    storages = Storage[value.storage for value in values(changed) if value isa Operand]
    return afterwards!(backlog, storages) do
        !is_new && isempty(changed) && isempty(removed) ||
            ask(:store_resident, step.resident, number, changed, removed)
        step.done += 1
    end
end

"Write a new array over the compact one that it replaces, and say whether there is such a one."
function store_in_place!(@nospecialize(old), new::Operand)
    target = old isa TorchArray ? old.ref.narrow : nothing
    fits = target !== nothing && sizeof(new.eltype) >= 4 && is_like(target, new)
    fits && copy_early!(target, new)
    return fits
end

is_like(a::Operand, b::Operand) = a.size == b.size && a.storage.place == b.storage.place

"Write a new array to compact memory, and say whether it is of a kind that is kept so."
function store_anew!(step::DeviceStep, unit::Unit, key::String, new::Operand)
    is_split(place_of(unit.x)) && !is_like(Operand(unit.dx), new) && return false
    form = key, torch_dtype(new.eltype), Tuple(reverse(new.size))
    outline = ask(:reserve_compact, step.resident, unit.number, form...; landing = true)
    outline === nothing && return false
    target = Operand(from_outline(outline...))
    target.storage.owner = new.storage.owner
    copy_into_zeros!(target, new)
    return true
end

for_storing(@nospecialize(value)) = value
for_storing(a::AbstractArray) = Array(a)

function for_storing(a::AnyTorchArray)
    values = strided(a)
    return Operand(values.ref.narrow === nothing ? values : copy(values)) # as Float32
end

"The keys of the new arrays that nothing else can reach, which torch need not copy."
function owned_outright(changed::RuleState)
    owners = IdDict{Any, Any}()
    for (key, a) in changed
        a isa Operand &&
            a.storage.dropped &&
            prod(a.size) == a.storage.length &&
            (owners[a.storage] = key)
    end
    return Any[values(owners)...]
end
