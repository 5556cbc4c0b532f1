# Julia values as Python objects. Every function here gives a new reference.

const MAX_NESTING = 100

function deeper(depth::Int)
    depth < MAX_NESTING && return depth + 1
    throw(ExchangeError(
        "a container is nested more than $MAX_NESTING deep, or contains itself. " *
            "Flatten it before passing it.",
    ))
end

"How a value is being converted. An immutable one would be boxed again for each item."
mutable struct Outbound
    const copying::Bool # whether an array with no memory to share is copied, and not refused
    const graphs::Bool # whether a tensor from Python goes back with its autograd graph
    const opaque::Union{Nothing, Vector{Any}} # collects the values that cross unconverted
    const depth::Int
    const seen::Union{Nothing, Dict{UInt, Tuple{Any, PyPtr}}} # containers, by address
end

function Outbound(copying::Bool = false; opaque = nothing)
    return Outbound(copying, false, opaque, 0, nothing)
end

"Part of an Objective's batch. That is only read, so one with no memory to share may be copied."
struct InBatch
    value::Any
end

function to_python(x::InBatch, how::Outbound)
    return to_python(x.value, Outbound(true, true, how.opaque, how.depth, nothing))
end

"A value that crosses as it is."
struct Opaque
    value::Any
end

function to_python(x::Opaque, ::Outbound)
    return call(python(:JuliaValue), (), (:_token => lend_value(x.value),))
end

"A tensor on the memory of a numeric array. `exchange/` has its method."
function array_to_python end

is_tensor_eltype(T::Type) = DLPack.dtype_of(T) !== nothing

to_python(@nospecialize(x)) = to_python(x, Outbound())::PyPtr

function to_python(@nospecialize(x), how::Outbound)
    reference = new_reference(x)::PyPtr
    reference == NULL || return reference
    x isa AbstractArray &&
        !(x isa Vector{Any}) &&
        is_tensor_eltype(eltype(x)) &&
        return array_to_python(x, how)
    crosses_by_item(x) || return new_opaque(x, how)
    how.seen === nothing && is_flat(x) && return new_container(x, how)
    # A container that is met again crosses once. Its first parent holds the reference.
    seen = @something how.seen Dict{UInt, Tuple{Any, PyPtr}}()
    key = Runtime.address_of(x)
    haskey(seen, key) && return incref(last(seen[key]))
    inner = Outbound(how.copying, how.graphs, how.opaque, deeper(how.depth), seen)
    seen[key] = (x, new_container(x, inner))
    return last(seen[key])
end

function crosses_by_item(@nospecialize(x))
    return x isa Union{Tuple, NamedTuple, Vector, AbstractDict} && !(x isa IdDict)
end

function is_flat(@nospecialize(x))
    x isa Union{Vector, AbstractDict} && return isempty(x)
    for i in 1:nfields(x)
        part = getfield(x, i)
        crosses_by_item(part) && !(part isa Vector{<:Number}) && return false
    end
    return true
end

function new_container(@nospecialize(x), how::Outbound)
    x isa AbstractDict && return new_dict(x, how)
    x isa Vector && return consume(checked ∘ CPython.PySequence_List, new_tuple(x, how))
    items = Any[getfield(x, i) for i in 1:nfields(x)]
    x isa Tuple && return new_tuple(items, how)
    return consume(call(:named_tuple_class, map(String, keys(x))...)) do class
        class == py.None && return new_opaque(x, how)
        construct(args) = checked(CPython.PyObject_Call(class, args, NULL))
        consume(construct, new_tuple(items, how))
    end
end

to_python(ptr::PyPtr, ::Outbound) = incref(ptr)
to_python(::Nothing, ::Outbound) = incref(py.None)
to_python(x::Bool, ::Outbound) = incref(x ? py.True : py.False)
to_python(x::Symbol, ::Outbound) = call(:JuliaSymbol, String(x))

function to_python(x::Union{BitInteger, BigInt}, ::Outbound)
    typemin(Int64) <= x <= typemax(Int64) && return checked(CPython.PyLong_FromLongLong(x))
    return checked(CPython.PyLong_FromString(string(x; base = 16), C_NULL, 16))
end

function to_python(x::Union{IEEEFloat, AbstractIrrational}, ::Outbound)
    return checked(CPython.PyFloat_FromDouble(x))
end

function to_python(x::Complex{<:Union{IEEEFloat, BitInteger, Bool}}, ::Outbound)
    return checked(CPython.PyComplex_FromDoubles(real(x), imag(x)))
end

function to_python(x::AbstractString, ::Outbound)
    text = String(x)
    return checked(CPython.PyUnicode_DecodeUTF8(text, sizeof(text), "surrogateescape"))
end

"Run `fill(container)` on a new container, which is dropped if that throws."
function filled(fill, container::PyPtr)
    return consume(ptr -> (fill(ptr); incref(ptr)), container)
end

function new_tuple(items::Union{Tuple, Vector}, how::Outbound)
    return filled(CPython.PyTuple_New(length(items))) do tuple
        for i in eachindex(items)
            CPython.PyTuple_SetItem(tuple, i - 1, to_python(items[i], how)::PyPtr)
        end
    end
end

function new_dict(@nospecialize(pairs), how::Outbound)
    return filled(CPython.PyDict_New()) do dict
        for (count, (key, value)) in enumerate(pairs)
            consume(new_tuple(Any[key, value], how)) do pair
                checked(CPython.PyDict_SetItem(dict, item(pair, 1), item(pair, 2)))
            end
            CPython.PyDict_Size(dict) == count || refuse_collision("Python", key)
        end
    end
end

function refuse_collision(language::String, @nospecialize(key))
    throw(ExchangeError(
        "the dict's key $(describe(key)) equals another in $language, so an entry would be " *
            "lost. Give the keys one type, or pass a list of pairs.",
    ))
end

function new_opaque(@nospecialize(x), how::Outbound)
    how.opaque === nothing || push!(how.opaque, x)
    return to_python(Opaque(x), how)
end
