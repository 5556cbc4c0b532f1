"""
    lend(A; to = :torch, copy = false) -> PyBridge.Object

A torch tensor, or with `to = :numpy` a NumPy array, on the memory of `A`, with the axes reversed.
`A` stays alive until Python's last alias of it dies, whatever becomes of the returned `Object`.

An array whose memory cannot be shared, such as a range, a `BitArray` or a reversed view, is
refused. `copy = true` lends a copy instead.
"""
function lend(A::AbstractArray; to::Symbol = :torch, copy::Bool = false)
    to in (:torch, :numpy) ||
        throw(ArgumentError("`to` must be :torch or :numpy, not :$to"))
    if !is_tensor_eltype(eltype(A))
        throw(ExchangeError(
            "cannot lend an array of $(eltype(A)): a tensor holds Bools, machine integers, " *
                "floats or complex floats. Convert it first, for example with `Float32.(A)`.",
        ))
    end
    if ndims(A) > DLPack.MAX_RANK
        throw(ExchangeError(
            "cannot lend more than $(DLPack.MAX_RANK) axes. Reshape the array.",
        ))
    end
    shared = copy ? packed_copy(A) : A
    return cross(() -> Object(new_tensor(shared, to, false)))
end

function lend(@nospecialize(x); kwargs...)
    throw(ExchangeError(
        "cannot lend a $(typeof(x)): `lend` takes a Julia array. " *
            "For a rank-0 tensor, use `lend(fill(x))`.",
    ))
end

"A copy of `A` with memory to share, on the same device."
function packed_copy(A::AbstractArray)
    root = memory_root(A)
    return device_of(root) == DLPack.HOST ?
        Array(A) :
        similar(root, eltype(A), size(A)) .= A
end

const Permuted = Union{Transpose{<:Number}, Adjoint{<:Real}, PermutedDimsArray}

"The `Array`, handle or device array whose memory holds `A` at fixed strides, or `nothing`."
memory_root(@nospecialize(A)) = nothing
memory_root(A::Union{Buffer, Handle}) = A
memory_root(A::Permuted) = memory_root(parent(A))

function memory_root(A::SubArray)
    regular = all(index -> index isa Union{Integer, AbstractRange{<:Integer}}, A.indices)
    return regular ? memory_root(parent(A)) : nothing
end

function memory_root(A::Union{ReshapedArray, ReinterpretArray})
    root = memory_root(parent(A))
    root === nothing && return nothing
    try
        strides(A)
    catch err
        err isa ArgumentError || rethrow() # how Base says that there are none
        return nothing
    end
    return root
end

first_address(A::AbstractArray) = UInt(pointer(A))
first_address(A::Permuted) = first_address(parent(A))
first_address(h::PackedHandle) = UInt(pointer(live_data(h)))
first_address(h::StridedHandle) = UInt(pointer(live_data(h), h.origin))

"The layout in which `to` can share `A`, or else a phrase that says why it cannot."
function shareable_layout(A::AbstractArray{T}, root, to::Symbol) where {T}
    root === nothing && return "has no strided memory to share"
    root isa Handle && check_live(root.lease)
    device = device_of(root)
    device == DLPack.HOST || to === :torch || return "is on a device"
    writable = !(root isa StridedHandle) || root.writable
    # torch ignores the read-only flag, and only a whole read-only handle gives its address.
    writable || to === :numpy && A === root || return "is read-only"
    lengths = collect(Int, size(A))
    steps = collect(
        Int,
        map((n, s) -> n > 1 && !isempty(A) ? s : abs(s), size(A), strides(A)),
    )
    any(<(0), steps) && return "has negative strides" # on which torch aborts the process
    address = first_address(A)
    address % datatype_alignment(T) == 0 || return "is not aligned"
    return Layout(T, DLPack.dtype_of(T), address, lengths, steps, writable, device)
end

"""
What keeps the memory of `root` where it is. From Julia 1.11 a `push!` moves a vector to a new
buffer and leaves this one alone. Before that, a reshape makes resizing throw.
"""
anchor(root::Handle) = root.data
anchor(root::Buffer) = root
anchor(root::Vector) = VERSION >= v"1.11" ? buffer(root) : reshape(root, length(root), 1)

"A new reference to a tensor on the memory of `A`, or, if `copying`, on a copy where need be."
function new_tensor(A::AbstractArray, to::Symbol, copying::Bool)
    root = memory_root(A)
    layout = shareable_layout(A, root, to)::Union{Layout, String}
    if layout isa String
        copying && return new_tensor(packed_copy(A), to, false)
        throw(ExchangeError(
            "cannot lend this $(summary(A)) to $to, because it $layout. " *
                "Lend a copy with `lend(A; copy = true)`; writes to that will not reach `A`.",
        ))
    end
    lease = root isa Handle && root.lease.scope !== nothing ? root.lease::Lease : nothing
    GC.@preserve root begin
        view = to === :torch && lease !== nothing ? view_of_storage(lease, layout) : NULL
        view == NULL && (view = hand_over(layout, anchor(root), lease, to))
    end
    return lease === nothing ? view : guarded_like(view, lease)
end

"`view`, which if `lease` is watched gets the hooks of an Objective's vector."
function guarded_like(view::PyPtr, lease::Lease)
    return is_watched(lease) ? consume(x -> call(:guarded, x, lease.source), view) : view
end

function array_to_python(@nospecialize(x::AbstractArray), how::Outbound)
    tensor = new_tensor(x, :torch, how.copying)::PyPtr
    root = how.graphs ? memory_root(x) : nothing
    root isa Union{Nothing, Buffer} && return tensor
    leases = root isa Handle ? (root.lease,) : reachable_leases(root)
    return isempty(leases) ? tensor : with_graph(tensor, first(leases), x === root)
end

"`view`, with the autograd graph of the argument that `lease` was borrowed from."
function with_graph(view::PyPtr, lease::Lease, is_whole::Bool)
    has_origin(lease) || return view
    return consume(x -> call(:with_graph, x, lease.origin, is_whole), view)
end

# Memory that came from torch goes back as a view of torch's own storage. That needs no loan, so
# Python frees it without Julia's help.
function view_of_storage(lease::Lease, layout::Layout)
    (lease.source == NULL || isempty(layout)) && return NULL
    dtype = DLPack.name(layout.dtype)
    shape, steps = Tuple(reverse(layout.size)), Tuple(reverse(layout.strides))
    view = call(:view_of, lease.object, lease.source, layout.address, dtype, shape, steps)
    view == py.None || return view
    CPython.Py_DecRef(view)
    return NULL
end

function hand_over(
    layout::Layout,
    @nospecialize(anchor),
    lease::Union{Nothing, Lease},
    to::Symbol,
)
    api = to === :torch ? torch_exchange_api() : nothing
    versioned = api !== nothing ||
        consume(as_result, call(:takes_versioned, String(to)))::Bool
    anchor isa DeviceHold && begin_device_hold!(anchor)
    loan = Loan(anchor, lease, layout.address, DLPack.nbytes(layout))
    block = open_loan!(loan, DLPack.tensor_bytes(layout))
    DLPack.write_tensor(block, layout, ReturnQueue.context(), ReturnQueue.deleter())
    if api !== nothing
        tensor = DLPack.give_tensor(api, block)
        tensor == NULL || return tensor
        try
            throw_python_error()
        finally
            close_loan!(block)
        end
    end
    managed = versioned ?
        block :
        DLPack.rewrite_as_legacy(block, ReturnQueue.body(block), ReturnQueue.body_deleter())
    return consume(DLPack.new_capsule(managed, versioned)) do capsule
        try
            (; type, id) = layout.device
            call(:import_capsule, capsule, String(to), (type, id), layout.writable)
        finally
            DLPack.isunused(capsule) && (DLPack.take_capsule(capsule); close_loan!(block))
        end
    end
end
