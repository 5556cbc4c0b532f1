"""
    borrow(x) -> TensorHandle or StridedHandle

View a torch tensor, a NumPy array or any other DLPack producer, without a copy. The axes are
reversed: torch's `t[i, j]` is `h[j+1, i+1]`. The handle holds the memory but no autograd graph,
until [`release!`](@ref), the end of its scope, or collection. A handle is returned as it is.
A tensor on a device gives a [`PyBridge.TorchArray`](@ref), or with CUDA.jl loaded a `CuArray`.

As after `t.numpy()`, a borrowed tensor's storage cannot be resized again. Moving it with
`share_memory_()`, or by sending it to a worker process, releases its handles.
"""
function borrow(x)
    return cross() do
        reference = new_reference(x)::PyPtr
        reference == NULL && throw(ExchangeError(not_a_tensor(x)))
        consume(ptr -> borrow_from(ptr, current_scope()), reference)
    end
end

borrow(h::Handle) = (check_live(h.lease); h)

function not_a_tensor(@nospecialize(x))
    x === nothing && return as_string(python(:NONE_IS_NO_TENSOR))
    return "cannot borrow a Julia $(typeof(x)): `borrow` takes a Python tensor or array. " *
        "To pass a Julia array the other way, use `lend`."
end

"A `TorchArray` on a tensor. `arrays/` has the method."
function on_torch_device end

function borrow_from(producer::PyPtr, scope::Scope)
    handle = borrow_quickly(producer, scope)
    handle === nothing || return handle
    return consume(call(:offer, producer, shared_device())) do offer
        offer == py.None && return on_torch_device(producer)
        source, storage = item(offer, 1), item(offer, 2)
        taken = take_export(source)
        layout = try
            checked_layout(taken, offer)
        catch
            DLPack.delete(taken)
            rethrow()
        end
        held = storage == py.None ? NULL : incref(storage)
        lease = Lease(scope, taken, held, layout.span, current_site())
        held == NULL || track!(lease, incref(source), item(offer, 6) != py.None)
        layout.device == DLPack.HOST || return on_device(lease, layout)
        handle = wrapper_for(layout.dtype, length(layout.size))(lease, layout)
        is_copy = item(offer, 6) == py.True && handle isa TensorHandle
        is_copy ? CopyHandle(handle.data, lease, Threads.threadid()) : handle
    end
end

"The GPU package's array for `lease`. Its views keep the memory, as a loan does, past a release."
function on_device(lease::Lease, layout::Layout)
    block = open_loan!(Loan(nothing, lease))
    array, hold = try
        device_array(BACKEND[], layout, LastAlias(lease, block))
    catch
        close_loan!(block)
        end_lease!(lease)
        rethrow()
    end
    lease.device, lease.escaped = begin_device_hold!(hold), true
    return array
end

"Called, perhaps as a finalizer, when the last array on a device's borrowed memory is gone."
struct LastAlias
    lease::Lease
    block::Ptr{Cvoid}
end

function (last::LastAlias)(@nospecialize(_...))
    last.lease(nothing)
    return ReturnQueue.give_back(last.block)
end

function take_export(source::PyPtr)
    CPython.type_of(source) == py.capsule && return DLPack.take_capsule(source)
    api = torch_exchange_api()
    api === nothing && return consume(DLPack.take_capsule, call(:capsule_of, source))
    taken = DLPack.take_tensor(api, source)
    return taken === DLPack.NO_EXPORT ? throw_python_error() : taken
end

function checked_layout(taken::DLPack.Export, offer::PyPtr)
    layout = DLPack.layout(taken; writable = item(offer, 3) == py.True)
    check_device(layout.device, item(offer, 2) != py.None)
    item(offer, 2) == py.None && return layout
    start, nbytes = as_int(item(offer, 4)) % UInt, as_int(item(offer, 5)) % UInt
    if !DLPack.lies_within(layout.span, start, nbytes)
        DLPack.malformed(
            "elements outside its storage, as after a failed or a shrinking resize",
        )
    end
    return layout
end
