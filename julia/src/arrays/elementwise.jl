# Broadcasts on `TorchArray`s, and the copies that are built on them.

struct TorchStyle{N} <: Broadcast.AbstractArrayStyle{N} end

TorchStyle{M}(::Val{N}) where {M, N} = TorchStyle{N}()

Base.BroadcastStyle(A::Type{<:AnyTorchArray}) = TorchStyle{ndims(A)}()

for W in (Triangles..., TorchDiagonal)
    @eval Base.BroadcastStyle(::Type{T}) where {T <: $W} = TorchStyle{2}()
end

function Base.BroadcastStyle(::TorchStyle{N}, ::StructuredMatrixStyle) where {N}
    return TorchStyle{max(N, 2)}()
end

"An expression's size, and a node for each array that it reads. Julia's own join those in `company`."
struct Reading
    size::Vector{Int}
    company::Any
    loads::Vector{Node}
    arrays::Vector{Any}
end

Reading(size::Dims, @nospecialize(company)) = Reading(Int[size...], company, Node[], [])

"The longest `TorchArray` in an expression, or `nothing`."
function longest_in(@nospecialize(x))
    x isa AnyTorchArray && return innermost(x)
    x isa Broadcasted || return nothing
    found = filter(!isnothing, Any[longest_in(arg) for arg in x.args])
    return isempty(found) ? nothing : argmax(length, found)
end

# One method, as Julia looks up those that it does not specialise slowly.
function element_of(@nospecialize(x), reading::Reading)
    x isa Number && return x
    x isa TorchArray && return load_of(x, reading)
    if x isa Broadcasted
        args = getfield(x, :args)
        elements = Vector{Any}(undef, nfields(args))
        for i in eachindex(elements)
            elements[i] = element_of(getfield(args, i), reading)
        end
        return trace(getfield(x, :f), elements)
    end
    x isa Wrapped && return load_of(strided(x), reading)
    x isa Union{Ref, AbstractArray{<:Any, 0}, Tuple{Any}} && return first(x)
    return load_of(beside(longest_in(reading.company), x), reading)
end

function load_of(a::TorchArray{T}, reading::Reading) where {T}
    length(a) == prod(reading.size) || refuse_if_split(a, "stretch")
    load = input(:load, T, stretched(Operand(a), reading.size))
    push!(reading.arrays, a)
    return element(last(push!(reading.loads, load)))
end

function check_places(place::Placement, reading::Reading)
    for load in reading.loads
        other = (load.value::Operand).storage.place
        other.device == place.device ||
            throw(ExchangeError(
                "a broadcast cannot mix arrays on $(place.device) and on $(other.device). " *
                    "Bring one over with `copyto!`.",
            ))
        other == place ||
            throw(ExchangeError(
                "a broadcast cannot mix a tensor that is sharded over ranks with one that is not " *
                    "sharded in the same way. Make the rule's arrays with `similar(x)` or `zero(x)`.",
            ))
    end
    return nothing
end

function as_node(@nospecialize(value), @nospecialize(T) = nothing)
    try
        return T === nothing ? node_of(value) : assigned(node_of(value), T)
    catch err
        err isa ArgumentError || rethrow()
        throw(untraceable("store this broadcast, because $(err.msg)"))
    end
end

function store!(
    backlog::Backlog,
    @nospecialize(dest::TorchArray),
    node::Node,
    reading::Reading,
)
    target = stretched(prepare_write(dest), reading.size)
    storage, count = target.storage, prod(reading.size)
    check_places(storage.place, reading)
    if any(load -> clashes(load.value::Operand, target), reading.loads)
        temporary = store!(backlog, similar(dest), node, reading)
        dest .= temporary
        release!(temporary)
    elseif node.op === :scalar &&
            storage.tensor === nothing &&
            storage.last_kernel == 0 &&
            count == storage.length
        # Not in the kernel, or a rule's first step would need one of its own.
        storage.initial = widest(node.value)
    elseif count > 0
        postpone!(backlog, target, node, reading.loads)
    end
    return dest
end

write!(dest::TorchArray{T}, @nospecialize(source)) where {T} = write!(
    dest,
    T,
    Reading(size(dest), dest),
    Ref{Any}(source),
)

# The source is in a `Ref`, or the closure would be compiled again for each expression.
function write!(dest::TorchArray, T::DataType, reading::Reading, source::Ref{Any})
    return postponing(; is_update = false) do backlog
        store!(backlog, dest, as_node(element_of(source[], reading), T), reading)
    end
end

function computed(@nospecialize(source), size::Dims)
    return postponing(; is_update = false) do backlog
        reading = Reading(size, source)
        node = as_node(element_of(source, reading))
        like = argmax(length, reading.arrays)
        store!(backlog, similar(like, node.type, size), node, reading)
    end
end

is_copy(bc::Broadcasted) = bc.f === identity && only(bc.args) isa AbstractArray

Base.copy(bc::Broadcasted{<:TorchStyle}) = computed(bc, size(bc))
Base.copy(bc::Broadcasted{TorchStyle{0}}) = computed(bc, ())

function Broadcast.materialize!(::TorchStyle, dest, bc::Broadcasted)
    check_broadcast_axes(axes(dest), bc.args...)
    return broadcast_into!(dest, bc)
end

function Base.copyto!(dest::TorchArray, bc::Broadcasted{Nothing})
    return Broadcast.materialize!(TorchStyle{ndims(dest)}(), dest, bc)
end

function broadcast_into!(@nospecialize(dest), @nospecialize(bc::Broadcasted))
    source = is_copy(bc) && size(only(bc.args)) == size(dest) ? only(bc.args) : nothing
    if dest isa TorchArray
        source === nothing || source isa AnyTorchArray || return upload!(dest, source)
        return write!(dest, bc)
    elseif dest isa Wrapped
        values = broadcast_into!(similar(innermost(dest), eltype(dest), size(dest)), bc)
        unwrap!(dest, values)
        release!(values)
        return dest
    end
    source === nothing || return copyto!(dest, Array(source))
    values = broadcast_into!(similar(longest_in(bc), eltype(dest), size(dest)), bc)
    copyto!(dest, download(eltype(dest), values))
    release!(values)
    return dest
end

Base.fill!(a::TorchArray, value) = write!(a, convert(eltype(a), value))
Base.clamp!(a::TorchArray, low, high) = a .= clamp.(a, low, high)
Base.zero(a::TorchArray) = fill!(similar(a), false)
Base.copy(a::TorchArray) = computed(a, size(a))
Base.copy(a::Union{Reshaped, Reinterpreted}) = copy(strided(a))
Base.copy(a::Picked) = strided(a)

for W in Flipped
    @eval Base.copy(a::$W) = copy(strided(a))
end

function Base.deepcopy_internal(a::TorchArray, copies::IdDict)
    return get!(() -> copy(a), copies, a)::typeof(a)
end

# What is written is the type, the device, the order of the axes in memory and then an `Array`. Stored
# files depend on that. An array that is met twice gives one `Array`, and so comes back as one.
function Serialization.serialize(s::AbstractSerializer, a::TorchArray)
    data = get!(() -> Array(a), s.table, (TorchArray, a))
    serialize_type(s, typeof(a))
    order = is_packed(a.size, a.strides) ? collect(1:ndims(a)) : sortperm(Int[a.strides...])
    return Serialization.serialize(s, (place_of(a).device, order, data))
end

function Serialization.deserialize(
    s::AbstractSerializer,
    ::Type{TorchArray{T, N}},
) where {T, N}
    device, order, data = Serialization.deserialize(s)
    return get!(s.table, (TorchArray, data)) do
        strides = packed_strides(size(data), order)
        upload!(new_array(T, size(data), strides, Placement(device, 0, 0)), data)
    end
end

function check_sizes(arrays::AbstractArray...)
    allequal(map(size, arrays)) && return nothing
    throw(DimensionMismatch("the arrays' sizes differ: $(join(map(size, arrays), ", "))"))
end

function Base.map(f, a::TorchArray, others::AbstractArray...)
    check_sizes(a, others...)
    return broadcast(f, a, others...)
end

function Base.map!(f, dest::TorchArray, a::TorchArray, others::TorchArray...)
    check_sizes(dest, a, others...)
    return broadcast!(f, dest, a, others...)
end

# torch draws them, from a seed that Julia's generator gives.
for (f, method) in (:randn! => "normal_", :rand! => "uniform_")
    @eval function Random.$f(generator::Random.AbstractRNG, a::TorchArray{<:AbstractFloat})
        target = write_now(refuse_if_split(a, "draw random numbers into"))
        ask_torch(:draw_into, target, $method, rand(generator, UInt64))
        return a
    end
end
