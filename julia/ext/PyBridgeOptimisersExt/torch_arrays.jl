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
    return PyBridge.afterwards!(() -> leaf.state = state, backlog, PyBridge.Block[])
end

"`new`, written into the arrays of `old` that it replaces, as all of Rprop's are at each step."
function in_old_arrays(old, new, arguments)
    blocks(value) = PyBridge.reachable(x -> x isa PyBridge.Block, value)
    before, after = blocks(old), blocks(new)
    spare, fresh = setdiff(before, after), setdiff(after, before)
    (isempty(spare) || isempty(fresh)) && return new
    setdiff!(spare, blocks(arguments))
    function reuse(a, b)
        if a isa TorchArray && typeof(a) === typeof(b) && size(a) == size(b)
            block = PyBridge.block_of(a)
            block in spare && PyBridge.block_of(b) in fresh || return b
            setdiff!(spare, [block])
            return a .= b
        end
        is_alike = a isa Union{Tuple, NamedTuple} && b isa Union{Tuple, NamedTuple}
        return is_alike && keys(a) == keys(b) ? map(reuse, a, b) : b
    end
    return reuse(old, new)
end
