# The short way for an ordinary torch tensor: the checks of `python/exchange.py`, with no Python
# frame, and without those that the export itself answers. Whatever fails one goes the long way,
# which accepts it or says why not.

"torch's classes and unbound methods, in the order of `exchange.torch_names`."
struct TorchNames
    Tensor::PyPtr
    Parameter::PyPtr
    requires_grad::PyPtr # the attribute's name
    grad::PyPtr          # likewise
    is_neg::PyPtr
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
    api = consume(DLPack.exchange_api, call(helper(:exchange, :torch_exchange_api), ()))
    TORCH[] = consume(call(helper(:exchange, :torch_names), ())) do names
        TorchNames(map_items(incref, names)...)
    end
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
A new reference to the storage of `tensor`, its address and its size. The size is 0 for anything but
an ordinary tensor, and then a Python error may be set.
"""
@inline function plain_storage(torch::TorchNames, tensor::PyPtr)
    class = CPython.type_of(tensor)
    plain = (class == torch.Tensor || class == torch.Parameter) &&
        identity_of(CPython.PyObject_CallOneArg(torch.is_neg, tensor)) == py.False
    storage = plain ? CPython.PyObject_CallOneArg(torch.untyped_storage, tensor) : NULL
    # Sparse, meta and zero tensors stop here, with no storage or no address.
    start = storage == NULL ? UInt(0) : address_from(torch.data_ptr, storage)
    return storage, start, start == 0 ? UInt(0) : address_from(torch.nbytes, storage)
end

function abandon(taken::DLPack.Export, storage::PyPtr)
    CPython.PyErr_Clear()
    DLPack.delete(taken)
    return CPython.Py_DecRef(storage)
end

"A handle on `tensor`, or `nothing` if it is anything but an ordinary real tensor on the host."
function borrow_quickly(tensor::PyPtr, scope::Scope)
    torch, api = TORCH[], TORCH_API[]
    api isa DLPack.DLPackExchangeAPI && !TRACING[] || return nothing
    storage, start, nbytes = plain_storage(torch, tensor)
    requires_grad = nbytes == 0 ?
        NULL :
        identity_of(CPython.PyObject_GetAttr(tensor, torch.requires_grad))
    exportable = requires_grad != NULL && cannot_resize(torch, tensor, storage)
    taken = exportable ? DLPack.take_tensor(api, tensor) : DLPack.NO_EXPORT
    layout = taken === DLPack.NO_EXPORT ? nothing : DLPack.plain_layout(taken)
    if layout === nothing || !DLPack.lies_within(layout, start, nbytes)
        abandon(taken, storage)
        return nothing
    end
    # The export of a tensor that requires a gradient holds its graph, and the storage is enough.
    held = requires_grad == py.False ? taken : DLPack.ENDED_EXPORT
    handle = new_handle(Lease(scope, held, storage, layout.span), layout)
    held === taken || DLPack.delete(taken)
    return handle
end

"Whether `storage` is, or could be made, non-resizable."
function cannot_resize(torch::TorchNames, tensor::PyPtr, storage::PyPtr)
    resizable = identity_of(CPython.PyObject_CallOneArg(torch.resizable, storage))
    resizable == py.True || return resizable == py.False
    return identity_of(CPython.PyObject_CallOneArg(torch.numpy, tensor)) != NULL
end
