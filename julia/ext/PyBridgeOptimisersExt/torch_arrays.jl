# A rule's broadcasts on a `TorchArray`, as one kernel with no temporaries.

const BY_ELEMENT = Symbol.(split(
    """
    Descent Momentum Nesterov RMSProp Rprop Adam Lion RAdam AdaMax OAdam AdaGrad AdaDelta AMSGrad
    NAdam AdamW AdaBelief WeightDecay SignDecay ClipGrad AccumGrad
    """,
))

function PyBridge.acts_by_element(::R) where {R <: AbstractRule}
    return parentmodule(R) === Optimisers && nameof(R) in BY_ELEMENT
end

PyBridge.acts_by_element(chain::OptimiserChain) = all(PyBridge.acts_by_element, chain.opts)

function Optimisers._update!(leaf::Optimisers.Leaf, x::TorchArray; grads, params)
    haskey(params, (leaf, x)) ||
        leaf.frozen ||
        !haskey(grads, leaf) ||
        PyBridge.postponing(backlog -> postpone_update!(backlog, leaf, x, grads[leaf]))
    return params[(leaf, x)] = x
end

# Not inlined, so that no array of the rule's stays on the stack.
@noinline function postpone_update!(backlog, leaf, x, gradients)
    state = applied!(leaf.rule, leaf.state, x, gradients...)
    return PyBridge.afterwards!(() -> leaf.state = state, backlog, PyBridge.Storage[])
end

"`new`, written into the arrays of `old` that it replaces, as all of Rprop's are at each step."
function in_old_arrays(old, new, arguments)
    storages(value) = PyBridge.reachable(x -> x isa PyBridge.Storage, value)
    before, after = storages(old), storages(new)
    spare, fresh = setdiff(before, after), setdiff(after, before)
    (isempty(spare) || isempty(fresh)) && return new
    setdiff!(spare, storages(arguments))
    function reuse(a, b)
        if a isa TorchArray && typeof(a) === typeof(b) && size(a) == size(b)
            storage = PyBridge.storage_of(a)
            storage in spare && PyBridge.storage_of(b) in fresh || return b
            setdiff!(spare, [storage])
            return a .= b
        end
        is_alike = a isa Union{Tuple, NamedTuple} && b isa Union{Tuple, NamedTuple}
        return is_alike && keys(a) == keys(b) ? map(reuse, a, b) : b
    end
    return reuse(old, new)
end
