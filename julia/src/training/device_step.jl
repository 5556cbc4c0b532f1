# A step of `pybridge.JuliaOptimizer` on `TorchArray`s. Every parameter is traced before any is written.

"`groups` has the options of each group, and how many of the units of `resident` it has."
function step_on_device!(@nospecialize(rule), groups::Vector, resident::Object)
    updates = Any[group_update(rule, options) for (options, _) in groups]
    widened, position, stateful = takes_float32(rule), 0, IdDict{Type, Bool}()
    with_temporaries() do
        postponing() do backlog
            for (update!, (options, count)) in zip(updates, groups), _ in 1:count
                position += 1
                index, negated = position - 1, is_negated(options)
                trace_one!(update!, backlog, resident, index, widened, negated, stateful)
            end
        end
    end
    return nothing
end

as_results(list) = map_items(as_result, list)

# Not inlined, so that no array of the rule's stays on the stack.
@noinline function trace_one!(
    @nospecialize(update!),
    backlog::Backlog,
    resident::Object,
    index::Int,
    widened::Bool,
    negated::Bool,
    stateful::IdDict{Type, Bool},
)
    items = ask(:outlines, resident, index; receive = as_results, landing = true)::Vector{
        Any,
    }
    array(wide) = from_outline(ntuple(_ -> popfirst!(items), 4)..., wide)
    x, dx = array(widened), array(widened)
    negated && (dx = similar(dx) .= .-dx)
    get!(() -> keeps_state(update!, x, dx), stateful, typeof(x)) ||
        return (update!(x, dx, nothing); nothing)
    received = RuleState()
    while !isempty(items)
        key, is_array = popfirst!(items), popfirst!(items)
        received[key] = is_array ? array(false) : popfirst!(items)
    end
    changed, removed = state_changes(update!, x, dx, received)
    map!(for_storing, values(changed))
    store_afterwards!(backlog, resident, index, changed, removed)
    return nothing
end

function store_afterwards!(
    backlog::Backlog,
    resident::Object,
    index::Int,
    changed::RuleState,
    removed::Vector{Any},
)
    blocks = Block[value.block for value in values(changed) if value isa Operand]
    return afterwards!(backlog, blocks) do
        ask(:store_resident, resident, index, changed, removed, owned_outright(changed))
    end
end

for_storing(@nospecialize(value)) = value
for_storing(a::AbstractArray) = Array(a)
for_storing(a::AnyTorchArray) = Operand(strided(a))

"The keys of the new arrays that nothing else can reach, which torch need not copy."
function owned_outright(changed::RuleState)
    owners = IdDict{Any, Any}()
    for (key, a) in changed
        a isa Operand &&
            a.block.dropped &&
            prod(a.size) == a.block.length &&
            (owners[a.block] = key)
    end
    return Any[values(owners)...]
end
