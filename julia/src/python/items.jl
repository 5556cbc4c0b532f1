# An `Object` as a collection, with Python's own keys and indices.

function Base.length(object::Object)
    return with_pointer(ptr -> checked(CPython.PyObject_Size(ptr)), object)
end

function Base.getindex(object::Object, @nospecialize(keys...))
    return with_key(object, keys) do ptr, key
        consume(as_result, CPython.PyObject_GetItem(ptr, key))
    end
end

function Base.setindex!(object::Object, @nospecialize(value), @nospecialize(keys...))
    with_key(object, keys) do ptr, key
        consume(new -> checked(CPython.PyObject_SetItem(ptr, key, new)), to_python(value))
    end
    return object
end

function with_key(f, object::Object, keys::Tuple)
    if any(key -> key isa Union{Colon, AbstractRange}, keys)
        throw(ExchangeError(
            "an Object takes Python's indices, and no Julia range or `:`. Index `borrow(x)` for " *
                "a tensor, or pass `PyBridge.pyimport(\"builtins\").slice(start, stop)`.",
        ))
    end
    key = length(keys) == 1 ? only(keys) : keys
    return with_pointer(ptr -> consume(key -> f(ptr, key), to_python(key)), object)
end

Base.IteratorSize(::Type{Object}) = Base.SizeUnknown() # a generator has no length

function Base.iterate(object::Object)
    iterator = with_pointer(ptr -> Object(checked(CPython.PyObject_GetIter(ptr))), object)
    return iterate(object, iterator)
end

function Base.iterate(::Object, iterator::Object)
    step = with_pointer(iterator) do ptr
        next = CPython.PyIter_Next(ptr)
        next == NULL && CPython.PyErr_Occurred() == NULL && return nothing
        consume(as_result, next), iterator
    end
    step === nothing && release!(iterator)
    return step
end
