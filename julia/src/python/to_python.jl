# Julia values as Python objects. Every function here gives a new reference.

const MAX_NESTING = 100

function deeper(depth::Int)
    depth < MAX_NESTING && return depth + 1
    throw(ExchangeError(
        "a container is nested more than $MAX_NESTING deep, or contains itself. " *
            "Flatten it before passing it.",
    ))
end

"How a value is being converted."
struct Outbound
    copying::Bool # whether an array with no memory to share is copied, rather than refused
    opaque::Union{Nothing, Vector{Any}} # collects the values that cross unconverted
    depth::Int
    graphs::Bool # whether a tensor that Python passed in goes back with its autograd graph
end

Outbound(copying::Bool = false, opaque = nothing) = Outbound(copying, opaque, 0, false)
deeper(how::Outbound) = Outbound(how.copying, how.opaque, deeper(how.depth), how.graphs)

"Part of an Objective's batch. That is only read, so one with no memory to share may be copied."
struct InBatch
    value::Any
end

as_batch(how::Outbound) = Outbound(true, how.opaque, how.depth, true)
to_python(x::InBatch, how::Outbound) = to_python(x.value, as_batch(how))

function array_to_python(@nospecialize(x::AbstractArray), how::Outbound)
    tensor = new_tensor(x, :torch, how.copying)::PyPtr
    root = how.graphs ? memory_root(x) : nothing
    root isa Handle && root.lease.origin != NULL || return tensor
    return consume(tensor) do detached
        call(helper(:exchange, :with_graph), (detached, root.lease.origin, x === root))
    end
end

to_python(@nospecialize(x)) = to_python(x, Outbound())::PyPtr

function to_python(@nospecialize(x), how::Outbound)
    reference = new_reference(x)::PyPtr
    reference == NULL || return reference
    x isa AbstractArray && is_tensor_eltype(eltype(x)) && return array_to_python(x, how)
    x isa Vector &&
        return consume(checked ∘ CPython.PySequence_List, new_tuple(x, deeper(how)))
    x isa AbstractDict && !(x isa IdDict) && return new_dict(x, deeper(how))
    return new_opaque(x, how)
end

to_python(ptr::PyPtr, ::Outbound) = incref(ptr)
to_python(::Nothing, ::Outbound) = incref(py.None)
to_python(x::Bool, ::Outbound) = incref(x ? py.True : py.False)
to_python(x::Tuple, how::Outbound) = new_tuple(x, deeper(how))
to_python(x::Symbol, ::Outbound) = call_half(:JuliaSymbol, String(x))

function to_python(x::Union{Base.BitInteger, BigInt}, ::Outbound)
    typemin(Int64) <= x <= typemax(Int64) && return checked(CPython.PyLong_FromLongLong(x))
    return checked(CPython.PyLong_FromString(string(x; base = 16), C_NULL, 16))
end

function to_python(x::Union{Base.IEEEFloat, AbstractIrrational}, ::Outbound)
    return checked(CPython.PyFloat_FromDouble(x))
end

function to_python(x::Complex{<:Union{Base.IEEEFloat, Base.BitInteger, Bool}}, ::Outbound)
    return checked(CPython.PyComplex_FromDoubles(real(x), imag(x)))
end

function to_python(x::AbstractString, ::Outbound)
    text = String(x)
    return checked(CPython.PyUnicode_DecodeUTF8(text, sizeof(text), "surrogateescape"))
end

function to_python(@nospecialize(x::NamedTuple), how::Outbound)
    class = call(helper(:values, :named_tuple_class), map(String, keys(x)))
    return consume(class) do class
        class == py.None && return new_opaque(x, how)
        consume(new_tuple(values(x), deeper(how))) do items
            checked(CPython.PyObject_Call(class, items, NULL))
        end
    end
end

function to_python(obj::Objective, ::Outbound)
    return consume(new_julia_value(obj)) do twin
        call_half(:objective_around, open_engine(obj), twin)
    end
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
        for (key, value) in pairs
            consume(new_tuple(Any[key, value], how)) do pair
                checked(CPython.PyDict_SetItem(dict, item(pair, 1), item(pair, 2)))
            end
        end
    end
end

function new_opaque(@nospecialize(x), how::Outbound)
    how.opaque === nothing || push!(how.opaque, x)
    return new_julia_value(x)
end

function new_julia_value(@nospecialize(x))
    connect_halves()
    return call(HALF.value_class, (lend_value(x),))
end
