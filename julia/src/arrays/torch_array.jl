"""
    PyBridge.TorchArray{T,N} <: DenseArray{T,N}
    PyBridge.TorchArray(tensor)

A torch tensor on any device, the CPU too, as a Julia array whose arithmetic runs as torch's kernels.
The axes are reversed, and it is held as a handle is. `lend(a)` gives the tensor back, and `Array(a)`
copies it to the host. Given a handle or a Julia array, it shares that memory.

It has what optimisers need: broadcasts and `map`, reductions, views and reshapes, matrix products
and `randn!`. Reading or writing one element throws, as does whatever is built on that.

An array made from it, by `similar`, `copy` or a broadcast, belongs to no scope. Nor does one from
`deserialize`, which is on the device that it was saved from.
"""
struct TorchArray{T, N} <: DenseArray{T, N}
    claim::Claim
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
    place::Place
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
    (; array, dtype, itemsize, place) = get!(FORMS, (form, widened)) do
        name, device, numbers... = split(form)
        bytes, sharding, held, layout... = parse.(Int, numbers)
        T = widened && name in ("float16", "bfloat16") ?
            Float32 :
            julia_eltype(name, tensor)
        N = length(layout) ÷ 2
        size, strides = Tuple(reverse(layout[1:N])), Tuple(reverse(layout[(N + 1):end]))
        Form(array_maker(T, size, strides), name, bytes, Place(device, sharding, held))
    end
    return array(Claim(Block(; place, itemsize, dtype, tensor, address)), offset)
end

function array_maker(::Type{T}, size::Dims{N}, strides::Dims{N}) where {T, N}
    return (claim, offset) -> TorchArray{T, N}(claim, offset, size, strides)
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

block_of(a::TorchArray) = a.claim.block
place_of(a::TorchArray) = block_of(a).place
check_live(a::TorchArray) = check_live(block_of(a))

function Operand(a::TorchArray)
    check_live(a)
    offset = has_copy(a.claim) ? a.offset - a.claim.narrow.offset : a.offset
    return Operand(block_of(a), eltype(a), offset, Int[a.size...], Int[a.strides...])
end

"`a` as the target of a write that is made at once, after those that wait."
function write_now(a::TorchArray)
    target = prepare_write(a)
    cross(() -> target.block.written = true; quiet = true)
    return target
end

prepare_write(a::TorchArray) = (copy_on_write!(a.claim); prepare_write(Operand(a)))

"Before any write to `a`."
function prepare_write(a::Operand)
    if prod(a.size) > 0 && any(i -> a.size[i] > 1 && a.strides[i] == 0, eachindex(a.size))
        throw(ReadOnlyError(
            "cannot write to an expanded tensor, whose elements share memory. Write to a `copy`.",
        ))
    end
    a.block.tensor === nothing && return a
    check_exposable(lease_of(a.block.tensor))
    announce_write(lease_of(a.block.tensor))
    return a
end

to_python(a::TorchArray, how::Outbound) = to_python(Operand(a), how)
borrow(a::TorchArray) = TorchArray(a)
release!(a::TorchArray) = release!(block_of(a))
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
Base.dataids(a::TorchArray) = (objectid(a.claim),)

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

packed_strides(size::Dims) = Base.size_to_strides(1, size...)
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
    place = prod(size) == length(a) ? place : Place(place.device, 0, 0)
    return new_array(T, size, strides, place)
end

function new_array(::Type{T}, size::Dims{N}, strides::Dims{N}, place::Place) where {T, N}
    block = Block(;
        place,
        itemsize = sizeof(T),
        dtype = torch_dtype(T),
        length = prod(size),
    )
    return TorchArray{T, N}(claimed(block), 0, size, strides)
end

function claimed(block::Block)
    claim, backlog = Claim(block), own_backlog()
    block.claim = WeakRef(claim)
    backlog === nothing ? cross(() -> allocate!(block)) : push!(backlog.made, block)
    return claim
end

# Display

function Base.showarg(io::IO, a::TorchArray, toplevel::Bool)
    print(io, toplevel ? "" : "::", typeof(a))
    toplevel && print(io, is_released(a) ? " (released)" : " on $(place_of(a).device)")
    return nothing
end

function is_released(a::TorchArray)
    (; dropped, tensor) = block_of(a)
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
        (
            println(io, ":");
            Base.print_array(IOContext(io, :typeinfo => eltype(a)), Array(a))
        )
    return nothing
end
