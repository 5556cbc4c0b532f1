# The short way for an ordinary torch tensor: the checks of `pybridge/_exchange/tensors.py`, with no Python
# frame, and without those that the export itself answers. Whatever fails one goes the long way,
# which accepts it or says why not.

"torch's classes and unbound methods, in the order of `torch_names`."
struct TorchNames
    Tensor::PyPtr
    Parameter::PyPtr
    requires_grad::PyPtr # the attribute's name
    is_neg::PyPtr
    detach::PyPtr
    numpy::PyPtr
    untyped_storage::PyPtr
    resizable::PyPtr
    data_ptr::PyPtr
    nbytes::PyPtr
end

const TORCH = Ref(TorchNames(ntuple(Returns(NULL), fieldcount(TorchNames))...))
const TORCH_API = Ref{Union{Missing, Nothing, DLPack.DLPackExchangeAPI}}(missing)

"torch's C exchange API, or `nothing` for a torch without one. Imports torch."
function torch_exchange_api()
    known = TORCH_API[]
    known === missing || return known
    api = consume(DLPack.exchange_api, call(:torch_exchange_api))
    names = call(:torch_names, CPython.field_address(LEDGER, :borrowed))
    TORCH[] = consume(names -> TorchNames(map_items(incref, names)...), names)
    TORCH_API[] = api
    return api
end

"Drop `result`, a C function's, and give its address for comparison with a constant."
identity_of(result::PyPtr) = (CPython.Py_DecRef(result); result)

function address_from(method::PyPtr, storage::PyPtr)
    result = CPython.PyObject_CallOneArg(method, storage)
    result == NULL && return UInt(0)
    value = UInt(CPython.PyLong_AsVoidPtr(result))
    CPython.Py_DecRef(result)
    return value
end

"""
A lease on `tensor`, and its description, if it is an ordinary real tensor on the host. A `brief` one
is only for a packed tensor, and does not yet stop it from being resized.
"""
@inline function quick_lease(tensor::PyPtr, scope::Scope, brief::Bool)
    torch, api = TORCH[], TORCH_API[]
    api isa DLPack.DLPackExchangeAPI && !TRACING[] || return nothing
    class = CPython.type_of(tensor)
    plain = (class == torch.Tensor || class == torch.Parameter) &&
        identity_of(CPython.PyObject_CallOneArg(torch.is_neg, tensor)) == py.False
    storage = plain ? CPython.PyObject_CallOneArg(torch.untyped_storage, tensor) : NULL
    # Sparse, meta and zero tensors stop here, with no storage or no address.
    start = storage == NULL ? UInt(0) : address_from(torch.data_ptr, storage)
    nbytes = start == 0 ? UInt(0) : address_from(torch.nbytes, storage)
    exportable = nbytes != 0 && (brief || cannot_resize(torch, tensor, storage))
    taken = exportable ? DLPack.take_tensor(api, tensor) : DLPack.NO_EXPORT
    if taken !== DLPack.NO_EXPORT
        described, _ = DLPack.header(taken)
        span = DLPack.packed_span(described)
        layout = span === nothing && !brief ? plain_layout(taken) : nothing
        span = layout === nothing ? span : layout.span
        known = described.dtype === DLPack.dtype_of(Float32) ||
            haskey(DLPack.ELTYPES, described.dtype)
        if span !== nothing &&
                known &&
                described.ndim <= DLPack.MAX_RANK &&
                DLPack.lies_within(span, start, nbytes)
            return Lease(scope, taken, storage, span, nothing), layout
        end
    end
    CPython.PyErr_Clear()
    DLPack.delete(taken)
    CPython.Py_DecRef(storage)
    return nothing
end

function plain_layout(taken::DLPack.Export)
    try
        layout = DLPack.layout(taken)
        return layout.device == DLPack.HOST && layout.eltype <: Real ? layout : nothing
    catch err
        return err isa ExchangeError ? nothing : rethrow()
    end
end

"A handle on the packed tensor that `lease` has exported. A `brief` one has no finalizer."
function packed_handle(lease::Lease, brief::Bool)
    tensor, _ = DLPack.header(lease.tensor)
    if tensor.dtype === DLPack.dtype_of(Float32)
        # the commonest, with no dispatch at all
        Base.Cartesian.@nexprs 5 n -> tensor.ndim == n &&
            return packed_handle(Wrapper{Float32, n}(), lease, tensor, brief)
    end
    return packed_handle(wrapper_for(tensor.dtype, tensor.ndim), lease, tensor, brief)
end

function packed_handle(::Wrapper{T, N}, lease::Lease, tensor, brief::Bool) where {T, N}
    size = ntuple(i -> DLPack.axis_length(tensor, N + 1 - i), Val(N))
    # fatou-ignore discouraged-function: the lease keeps the memory
    data = unsafe_wrap(Array, Ptr{T}(lease.address), size)
    brief || finalizer(lease, buffer(data))
    return TensorHandle(data, lease)
end

function requires_grad(tensor::PyPtr)
    answer = checked(CPython.PyObject_GetAttr(tensor, TORCH[].requires_grad))
    return identity_of(answer) == py.True
end

"A handle on `tensor`, or `nothing` if it is anything but an ordinary real tensor on the host."
function borrow_quickly(tensor::PyPtr, scope::Scope, note_origin::Bool = false)
    lease, layout = @something quick_lease(tensor, scope, false) return nothing
    handle = layout === nothing ?
        packed_handle(lease, false) :
        wrapper_for(layout.dtype, length(layout.size))(lease, layout)
    requires_grad(tensor) || (track!(lease, incref(tensor)); return handle)
    # Its export holds its graph, and a detached alias is enough.
    track!(lease, checked(CPython.PyObject_CallOneArg(TORCH[].detach, tensor)))
    taken, lease.tensor = lease.tensor, DLPack.ENDED_EXPORT
    DLPack.delete(taken)
    note_origin && set_origin!(lease, tensor)
    return handle
end

function set_origin!(lease::Lease, tensor::PyPtr)
    lease.origin = checked(CPython.PyWeakref_NewRef(tensor, NULL))
    LEDGER.with_origin += 1
    return nothing
end

is_tensor(ptr::PyPtr) = CPython.type_of(ptr) == TORCH[].Tensor

"A handle that, if it goes on to be an Objective's batch, brings the tensor's graph along."
function borrow_argument(ptr::PyPtr)
    scope = current_scope()
    handle = borrow_quickly(ptr, scope, true)
    handle === nothing || return handle
    handle = borrow_from(ptr, scope)
    if consume(as_result, call(:has_graph, ptr))
        set_origin!(first(reachable_leases(handle)), ptr)
    end
    return handle
end

"""
Handles on item `i` of Python's lists of parameters and of gradients, or `nothing` unless they are
packed floats alike. They serve one call of an optimiser's rule, a thousand times in a step, so what
only a handle that outlives it would need waits for `secure_if_kept`.
"""
function borrow_briefly(parameters::Object, gradients::Object, i::Int, scope::Scope)
    torch_exchange_api()
    parameter, gradient = list_pointer(parameters, i), list_pointer(gradients, i)
    x, _ = @something quick_lease(parameter, scope, true) return nothing
    dx, _ = @something quick_lease(gradient, scope, true) return nothing
    ours, theirs = first(DLPack.header(x.tensor)), first(DLPack.header(dx.tensor))
    alike = (x.nbytes, ours.dtype, ours.ndim) === (dx.nbytes, theirs.dtype, theirs.ndim)
    alike && ours.dtype in (DLPack.dtype_of(Float32), DLPack.dtype_of(Float64)) ||
        return nothing
    return Pair{Any, Any}(packed_handle(x, true), packed_handle(dx, true))
end

"Make `h` an ordinary handle, if it has left `scope` or has been lent on."
function secure_if_kept(h::TensorHandle, scope::Scope)
    lease = h.lease
    lease.live && (lease.scope !== scope || lease.holds > 1) || return nothing
    finalizer(lease, buffer(h.data))
    return guarded(() -> CPython.Py_DecRef(call(:forbid_resizing, lease.object)))
end

"Before torch moves `storage` and frees its memory: release its handles, or say that one is pinned."
function end_borrows_of(storage::Object)
    on_it(lease) = lease.object == lease_of(storage).object && lease.nbytes > 0
    leases = collect(Lease, Iterators.filter(on_it, LEASES))
    release!(storage)
    is_free = all(lease -> lease.holds == (lease.scope !== nothing), leases)
    is_free && foreach(end_lease!, leases)
    return is_free
end

"Whether `storage` is, or could be made, non-resizable."
function cannot_resize(torch::TorchNames, tensor::PyPtr, storage::PyPtr)
    resizable = identity_of(CPython.PyObject_CallOneArg(torch.resizable, storage))
    resizable == py.True || return resizable == py.False
    return identity_of(CPython.PyObject_CallOneArg(torch.numpy, tensor)) != NULL
end
