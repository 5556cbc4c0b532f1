"""
    PyBridge.Object

A Python object. Like a handle, it lasts until [`release!`](@ref), the end of its scope, or its
collection. It has properties, it can be called, indexed and iterated, it has Python's `length`,
and `convert` turns it into a plain value. Indices are Python's own, so the first is 0.

A property, an item or a call gives `nothing`, a `Bool`, a number, a `String` or a `Tuple` where Python
gives the like, and an `Object` otherwise. A NumPy scalar is a number of the same type.
"""
mutable struct Object
    const lease::Lease

    # Takes over the reference.
    function Object(reference::PyPtr, scope::Scope = current_scope())
        lease = Lease(scope, DLPack.NO_EXPORT, reference, 1:0, current_site())
        return finalizer(lease, new(lease))
    end
end

lease_of(object::Object) = getfield(object, :lease)

@inline current_site() = TRACING[] ? capture_site() : nothing

@noinline capture_site() = Site(
    backtrace(),
    can_enter() ? guarded(() -> consume(as_result, call(:caller))) : nothing,
)

"End Julia's use of `lease`, from any thread."
function end_lease!(lease::Lease)
    lease.live && lease.made !== nothing && (lease.released = current_site())
    can_enter() && return guarded(() -> settle!(lease))
    return disable_sigint(() -> lease(nothing))
end

release!(object::Object) = end_lease!(lease_of(object))

"""
A new reference to the Python object that `x` stands for, or `NULL` if it stands for none.
Extensions add their package's wrappers.
"""
new_reference(@nospecialize(x)) = NULL

function new_reference(object::Object)
    lease = lease_of(object)
    check_live(lease)
    return GC.@preserve object incref(lease.object)
end

"Hold the Python object that `wrapper` stands for until `owner` is collected. Inside the gate only."
function lease_while_alive(@nospecialize(owner), @nospecialize(wrapper))
    lease = Lease(UNSCOPED, DLPack.NO_EXPORT, new_reference(wrapper), 1:0, nothing)
    finalizer(lease, owner)
    return lease
end

const TOMBSTONE = Ref(NULL) # until the first is needed

"A new reference to what a released PythonCall or PyCall object points at."
tombstone() = (TOMBSTONE[] = incref(python(:TOMBSTONE)))

"A new reference to what another package's wrapper points at."
function share_reference(ptr::PyPtr)
    return ptr == NULL || ptr == TOMBSTONE[] ? throw_released() : incref(ptr)
end

"The Python object that `x` stands for as an `Object`, or `nothing` if it stands for none."
function as_object(@nospecialize(x))
    return guarded(() -> (ptr = new_reference(x)) == NULL ? nothing : Object(ptr))
end

"`result`, or Python's error if the C function that gave it failed."
checked(result::PyPtr) = result == NULL ? throw_python_error() : result
checked(status::Union{Cint, Int}) = status == -1 ? throw_python_error() : status

"Return `f(reference)`, and drop `reference`, a C function's result, whatever happens."
function consume(f, reference::PyPtr)
    checked(reference)
    try
        return f(reference)
    finally
        CPython.Py_DecRef(reference)
    end
end

"Enter Python and return `f` of a pointer to `object`."
function with_pointer(f::F, object::Object) where {F}
    return cross(() -> consume(f, new_reference(object)))
end

attribute(object::PyPtr, name) = checked(CPython.PyObject_GetAttrString(object, name))
item(tuple::PyPtr, i::Int) = CPython.PyTuple_GetItem(tuple, i - 1)

"Call `f` with Julia values, or with pointers, which stay the caller's. Gives a new reference."
function call(f::PyPtr, args::Union{Tuple, Vector}, kwargs = (), how = Outbound())
    return consume(new_tuple(args, how)) do positional
        isempty(kwargs) && return checked(CPython.PyObject_Call(f, positional, NULL))
        named = Pair{String, Any}[String(name) => value for (name, value) in kwargs]
        consume(new_dict(named, how)) do keywords
            checked(CPython.PyObject_Call(f, positional, keywords))
        end
    end
end

"""
    PyBridge.pyimport(name) -> PyBridge.Object

Import a Python module, and start Python if it is not running.
"""
function pyimport(name::AbstractString)
    return cross(() -> Object(checked(CPython.PyImport_ImportModule(name))))
end

function Base.getproperty(object::Object, name::Symbol)
    return with_pointer(ptr -> consume(as_result, attribute(ptr, name)), object)
end

function Base.setproperty!(object::Object, name::Symbol, value)
    with_pointer(object) do ptr
        consume(to_python(value)) do converted
            checked(CPython.PyObject_SetAttrString(ptr, name, converted))
        end
    end
    return value
end

function Base.hasproperty(object::Object, name::Symbol)
    return with_pointer(ptr -> CPython.hasattr(ptr, String(name)), object)
end

function Base.propertynames(object::Object, ::Bool = false)
    can_enter() || return Symbol[] # the REPL completes on another thread
    return with_temporaries() do
        Symbol.(convert(Vector{String}, pyimport("builtins").dir(object)))
    end
end

function (object::Object)(@nospecialize(args...); kwargs...)
    return call_object(object, Any[args...], Pair{Symbol, Any}[kwargs...])
end

# It takes vectors, since each type of tuple would cost a tenth of a second to compile the gate for.
@noinline function call_object(object::Object, args::Vector{Any}, kwargs::Vector)
    is_users = GOVERNED[] && !task_state().inside
    return with_pointer(object) do ptr
        run() = call(ptr, args, kwargs)
        consume(as_result, is_users ? weighed(run, ptr) : run())
    end
end

Broadcast.broadcastable(object::Object) = Ref(object)

function Base.show(io::IO, object::Object)
    text = if !lease_of(object).live
        "released"
    elseif can_enter()
        with_pointer(ptr -> consume(as_string, CPython.PyObject_Repr(ptr)), object)
    else
        "not readable on this thread"
    end
    return print(io, "PyBridge.Object(", text, ")")
end

function refuse_copy()
    throw(ExchangeError(
        "Julia cannot copy or serialize a Python object. Copy it in Python, or store " *
            "its data: `Array(borrow(x))` for a tensor, `Array(obj.parameters)` for an Objective.",
    ))
end

Base.deepcopy_internal(::Object, ::IdDict) = refuse_copy()
Serialization.serialize(::AbstractSerializer, ::Object) = refuse_copy()
