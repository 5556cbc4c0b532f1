"Shares PythonCall's interpreter, and lets each package take the other's objects."
module PyBridgePythonCallExt

using PyBridge: PyBridge, Handle, Object, Objective, PyPtr, ViewOf
using PythonCall: PythonCall, Py, PyArray, PyDict, PyException, PyIterable, PyList, PySet

function PyBridge.new_reference(x::Union{Py, PyArray, PyDict, PyIterable, PyList, PySet})
    wrapper = Py(x)
    return GC.@preserve wrapper PyBridge.share_reference(PyPtr(PythonCall.getptr(wrapper)))
end

PyBridge.wrapped_exception(err::PyException) = Py(err)
PyBridge.wrapper_like(::Py) = Py

const PythonCallPtr = typeof(PythonCall.getptr(PythonCall.PyNULL))

# A handle goes as a tensor. PythonCall's own array wrapper would give out its bare pointer,
# which no release could take back.
function PythonCall.Py(x::Union{Object, Objective, Handle, ViewOf{Handle}})
    return PyBridge.cross(() -> PythonCall.pynew(PythonCallPtr(PyBridge.to_python(x))))
end

PythonCall.ispy(::Object) = true

for operator in (:+, :-, :*, :/, :^, :(==), :<, :<=, :>, :>=)
    @eval Base.$operator(a::Py, b::Object) = $operator(a, Py(b))
    @eval Base.$operator(a::Object, b::Py) = $operator(Py(a), b)
end

PyBridge.isreleasable(::Py) = true
PyBridge.isforeign(::Py) = true

"`pybuiltins.None` and its like: single wrappers that all of PythonCall uses."
const SHARED = Base.IdSet{Any}()

function PyBridge.release!(x::Py)
    x in SHARED && return nothing
    return PyBridge.guarded() do
        # A null `Py` would crash whatever touched it.
        tombstone = PythonCall.pynew(PythonCallPtr(PyBridge.tombstone()))
        held = PyPtr(PythonCall.getptr(x))
        PythonCall.pycopy!(
            x,
            tombstone,
        ) # not `pydel!(x)`, after which `x` may be given out again
        PythonCall.pydel!(tombstone)
        PyBridge.CPython.Py_DecRef(held)
    end
end

function PyBridge.release!(::PyArray)
    throw(PyBridge.ExchangeError(
        "a PyArray cannot be released, because nothing checks its later use. Use `borrow`.",
    ))
end

function julia_value(object::Object)
    wrapper = Py(object)
    return PythonCall.pyisjl(wrapper) ? PythonCall.pyjlvalue(wrapper) : nothing
end

include("call_hook.jl")

function __init__()
    PyBridge.offer_python(PythonCall.python_library_handle())
    # Now, since PythonCall's own `pyimport("pybridge")` may come before any call of ours.
    if PyBridge.has_gil()
        path = PyBridge.python_file("adopt")
        PythonCall.pyimport("runpy").run_path(path)["find_package"](path)
    end
    mark_calls()
    builtins = PythonCall.pybuiltins
    union!(SHARED, getfield(builtins, name) for name in names(builtins; all = true))
    push!(PyBridge.FOREIGN_QUEUES, PythonCall.GC.gc)
    push!(PyBridge.BEFORE_COLLECTION, forget_spare_wrappers)
    push!(PyBridge.UNWRAPPERS, julia_value)
    push!(PyBridge.CALL_HOOKS, set_hook)
    return nothing
end

end
