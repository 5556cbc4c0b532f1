# Python's `copy` and `pickle` of a Julia value.

"""
A deep copy, and the table with which to make the next one, so that what two values share stays shared.
A function is not copied, as in Python.
"""
function copy_for_python(@nospecialize(x), copies::Union{Nothing, IdDict})
    table = @something copies IdDict()
    return Opaque(x isa Function ? x : Base.deepcopy_internal(x, table)), table
end

# The bytes cross as a string, which keeps any bytes and needs no torch.
serialize_for_python(@nospecialize(x)) = sprint(Serialization.serialize, x)

function deserialize_for_python(bytes::String)
    return Opaque(Serialization.deserialize(IOBuffer(bytes)))
end
