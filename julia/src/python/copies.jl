# Python's `copy` and `pickle` of a Julia value.

"""
A deep copy, and the table with which to make the next one, so that what two values share stays shared.
A function is not copied, as in Python.
"""
function copy_for_python(@nospecialize(x), copies::Union{Nothing, IdDict})
    table = @something copies IdDict()
    return Opaque(x isa Function ? x : Base.deepcopy_internal(x, table)), table
end

"""
Julia's serializer stores an anonymous function whole. But if it has keywords, its body is a hidden
global function, which is stored by a name that means nothing, or another function, when it is read.
"""
mutable struct WholeFunctions{I <: IO} <: AbstractSerializer
    const io::I
    counter::Int
    const table::IdDict{Any, Any}
    const pending_refs::Vector{Int}
    const version::Int
end

WholeFunctions(io::IO) = WholeFunctions(io, 0, IdDict(), Int[], Int(ser_version))

function is_hidden_body(@nospecialize(T))
    return T <: Function && parentmodule(T) === Main && startswith(String(nameof(T)), "##")
end

function should_send_whole_type(s::WholeFunctions, T::DataType)
    return is_hidden_body(T) || @invoke should_send_whole_type(s::Any, T::DataType)
end

function Serialization.serialize(s::WholeFunctions, name::GlobalRef)
    value = isdefined(name.mod, name.name) ? getglobal(name.mod, name.name) : nothing
    is_hidden_body(typeof(value)) && return Serialization.serialize(s, value)
    return @invoke Serialization.serialize(s::AbstractSerializer, name::GlobalRef)
end

# The bytes cross as a string, which keeps any bytes and needs no torch.
function serialize_for_python(@nospecialize(x))
    return sprint() do io
        s = WholeFunctions(io)
        writeheader(s)
        Serialization.serialize(s, x)
    end
end

function deserialize_for_python(bytes::String)
    return Opaque(Serialization.deserialize(IOBuffer(bytes)))
end
