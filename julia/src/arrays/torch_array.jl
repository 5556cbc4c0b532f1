"""
    PyBridge.TorchArray{T,N} <: DenseArray{T,N}
    PyBridge.TorchArray(tensor)

A torch tensor on any device, the CPU too, as a Julia array whose arithmetic runs as torch's kernels.
As with a handle, the axes are reversed and a scope releases it. `lend(a)` gives the tensor back, and
`Array(a)` copies it to the CPU. Given a handle or a Julia array, it shares that memory.

It has what optimisers need: broadcasts and `map`, reductions, views and reshapes, matrix products and
factorisations, and `randn!`. Reading or writing one element throws, as does whatever is built on that.

An array made from it, by `similar`, `copy` or a broadcast, belongs to no scope. Nor does one from
`deserialize`, which is on the device that it was saved from.
"""
struct TorchArray{T, N} <: DenseArray{T, N}
    ref::StorageRef
    offset::Int
    size::Dims{N}
    strides::Dims{N}
end

function TorchArray(@nospecialize(tensor))
    if with_temporaries(() -> as_object(tensor) === nothing)
        throw(ExchangeError(
            "a TorchArray wraps a tensor or an array, not a Julia $(typeof(tensor)). " *
                "For one number, use `TorchArray(fill(x))`.",
        ))
    end
    return from_outline(ask(:outline, tensor)...)
end

function TorchArray(A::AbstractArray)
    tensor = lend(A)
    try
        return TorchArray(tensor)
    finally
        release!(tensor)
    end
end

TorchArray(a::TorchArray) = (check_live(a); a)

on_torch_device(tensor) = from_outline(consume(as_result, call(:outline, tensor))...)

"All that tensors of one type, shape and place have in common. `array` makes a `TorchArray`."
struct Form
    array::Any
    dtype::String
    itemsize::Int
    place::Placement
    is_watched::Bool
end

const FORMS = Dict{Tuple{String, Bool}, Form}()

"From what `outline` in `pybridge/_kernels/tensors.py` gives. A `widened` one is read as Float32."
function from_outline(
    form::String,
    tensor::Object,
    address::Int,
    offset::Int,
    widened::Bool = false,
)
    length(FORMS) > 10_000 && empty!(FORMS)
    (; array, dtype, itemsize, place, is_watched) = get!(FORMS, (form, widened)) do
        name, device, numbers... = split(chopsuffix(form, " watched"))
        bytes, sharding, held, layout... = parse.(Int, numbers)
        T = name == "compact" || widened && name in ("float16", "bfloat16") ?
            Float32 :
            julia_eltype(name, tensor)
        N = length(layout) ÷ 2
        size, strides = Tuple(reverse(layout[1:N])), Tuple(reverse(layout[(N + 1):end]))
        place = Placement(device, sharding, held)
        Form(array_maker(T, size, strides), name, bytes, place, endswith(form, "watched"))
    end
    is_watched && guarded(() -> track!(lease_of(tensor), new_reference(tensor), true))
    return array(StorageRef(Storage(; place, itemsize, dtype, tensor, address)), offset)
end

function array_maker(::Type{T}, size::Dims{N}, strides::Dims{N}) where {T, N}
    return (ref, offset) -> TorchArray{T, N}(ref, offset, size, strides)
end

function julia_eltype(dtype::AbstractString, tensor::Object)
    for T in values(DLPack.ELTYPES)
        torch_dtype(T) == dtype && return T
    end
    release!(tensor)
    cure = dtype == "bfloat16" ? "Run `using BFloat16s`, or convert" : "Convert"
    throw(ExchangeError(
        "Julia has no type for $dtype elements. $cure the tensor with `.float()`.",
    ))
end

storage_of(a::TorchArray) = a.ref.storage
place_of(a::TorchArray) = storage_of(a).place
check_live(a::TorchArray) = check_live(storage_of(a))

function Operand(a::TorchArray)
    check_live(a)
    a.ref.narrow !== nothing && storage_of(a).dtype == "compact" && copy_on_write!(a.ref)
    storage_of(a).tensor === nothing || catch_up(lease_of(storage_of(a).tensor))
    offset = has_copy(a.ref) ? a.offset - a.ref.narrow.offset : a.offset
    return Operand(storage_of(a), eltype(a), offset, Int[a.size...], Int[a.strides...])
end

"`a` as the target of a write that is made at once, after those that wait."
function write_now(a::TorchArray)
    target = prepare_write(a)
    cross(() -> begin_write!(target.storage); quiet = true, own = true)
    return target
end

prepare_write(a::TorchArray) = (copy_on_write!(a.ref); prepare_write(Operand(a)))

"Before any write to `a`."
function prepare_write(a::Operand)
    if prod(a.size) > 0 && any(i -> a.size[i] > 1 && a.strides[i] == 0, eachindex(a.size))
        throw(ReadOnlyError(
            "cannot write to an expanded tensor, whose elements share memory. Write to a `copy`.",
        ))
    end
    a.storage.tensor === nothing || check_unlocked(lease_of(a.storage.tensor))
    return a
end

function to_python(a::TorchArray, how::Outbound)
    operand = Operand(a)
    has_copy(a.ref) && land_before([operand])
    view = to_python(operand, how)
    lease = allocate!(storage_of(a))
    return guarded_like(how.graphs ? with_graph(view, lease, false) : view, lease)
end

borrow(a::TorchArray) = TorchArray(a)
release!(a::TorchArray) = release!(storage_of(a))
isreleasable(::TorchArray) = true

function lend(a::TorchArray; to::Symbol = :torch, copy::Bool = false)
    to === :torch ||
        throw(ExchangeError("a TorchArray is lent only to torch. Lend `Array(a)`."))
    shared = copy ? Base.copy(a) : a
    return cross(() -> Object(to_python(shared)))
end

Base.size(a::TorchArray) = a.size
Base.strides(a::TorchArray) = a.strides
Base.elsize(::Type{<:TorchArray{T}}) where {T} = sizeof(T)
dataids(a::TorchArray) = (objectid(a.ref),)

function Base.unsafe_convert(::Type{Ptr{T}}, ::TorchArray{T}) where {T}
    throw(untraceable(
        "give a pointer, which BLAS and LAPACK need, to `$(outermost_call())`",
    ))
end

"The function of Base or of a standard library that the user's code has called."
function outermost_call()
    ours(frame) = startswith(String(frame.file), pkgdir(@__MODULE__) * "/src")
    julias(frame) = !isabspath(String(frame.file)) && endswith(String(frame.file), ".jl") ||
        occursin("stdlib", String(frame.file))
    frames = collect(Iterators.takewhile(julias, Iterators.dropwhile(ours, stacktrace())))
    filter!(frame -> Base.isidentifier(frame.func) || Base.isoperator(frame.func), frames)
    return isempty(frames) ? :getindex : last(frames).func
end

function refuse_if_split(a::TorchArray, what::String)
    is_split(place_of(a)) &&
        throw(ExchangeError(
            "cannot $what a tensor that is sharded over ranks, of which this rank has only a part. " *
                "Broadcasts among its own `similar`s, and reductions of all of it, do work. " *
                "For more, leave this parameter unsharded.",
        ))
    return a
end

# New arrays

packed_strides(size::Dims) = size_to_strides(1, size...)
packed_strides(size::Dims, order::Vector) = packed_strides(size[order])[invperm(order)]

function is_packed(size::Dims, strides::Dims)
    return prod(size) == 0 ||
        all(map((n, s, t) -> n == 1 || s == t, size, strides, packed_strides(size)))
end

function Base.similar(a::TorchArray, ::Type{T}, size::Dims{N}) where {T, N}
    check_live(a)
    is_tensor_eltype(T) || return Array{T}(undef, size)
    all(>=(0), size) || throw(ArgumentError("invalid array dimensions $size"))
    place, strides = place_of(a), packed_strides(size)
    if N > 2 && size == a.size && !is_packed(size, a.strides) && !any(iszero, a.strides)
        # Channels-last stays so, or no kernel over it and its state would be one flat loop.
        strides = packed_strides(size, sortperm(collect(a.strides)))
    end
    place = prod(size) == length(a) ? place : Placement(place.device, 0, 0)
    return new_array(T, size, strides, place, storage_of(a).owner)
end

function new_array(
    ::Type{T},
    size::Dims{N},
    strides::Dims{N},
    place::Placement,
    owner::Int = 0,
) where {T, N}
    storage = Storage(;
        place,
        owner,
        itemsize = sizeof(T),
        dtype = torch_dtype(T),
        length = prod(size),
    )
    return TorchArray{T, N}(new_reference_to(storage), 0, size, strides)
end

function new_reference_to(storage::Storage)
    ref, backlog = StorageRef(storage), own_backlog()
    storage.ref = WeakRef(ref)
    backlog === nothing ?
        cross(() -> allocate!(storage); own = true) :
        (push!(backlog.made, storage); backlog.allocated += storage_bytes(storage))
    return ref
end

# Display

function Base.showarg(io::IO, a::TorchArray, toplevel::Bool)
    print(io, toplevel ? "" : "::", typeof(a))
    toplevel && print(io, is_released(a) ? " (released)" : " on $(place_of(a).device)")
    return nothing
end

function is_released(a::TorchArray)
    (; dropped, tensor) = storage_of(a)
    return dropped || tensor !== nothing && !lease_of(tensor).live
end

"Whether its values are few enough to fetch for a glance, and can be."
function is_shown(a::TorchArray)
    place = place_of(a)
    readable = can_enter() && !is_released(a) && !is_split(place) && place.device != "meta"
    return readable && 0 < length(a) <= 10^6
end

Base.show(io::IO, a::TorchArray) = is_shown(a) ? show(io, Array(a)) : summary(io, a)

function Base.show(io::IO, ::MIME"text/plain", a::TorchArray)
    summary(io, a)
    is_shown(a) &&
        (println(io, ":"); print_array(IOContext(io, :typeinfo => eltype(a)), Array(a)))
    return nothing
end
