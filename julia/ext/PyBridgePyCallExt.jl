"Shares PyCall's interpreter, and lets each package take the other's objects."
module PyBridgePyCallExt

using Libdl: Libdl
using PyBridge: PyBridge, Handle, Object, Objective, PackedHandle, PyPtr, ViewOf
using PyCall: PyCall, PyError, PyObject

PyBridge.new_reference(
    x::Union{PyCall.PyArray, PyCall.PyDict, PyCall.PyVector},
) = PyBridge.new_reference(PyObject(x))

function PyBridge.new_reference(x::PyObject)
    return GC.@preserve x PyBridge.share_reference(PyPtr(PyCall.PyPtr(x)))
end

PyBridge.wrapper_like(::PyObject) = PyObject

function PyBridge.wrapped_exception(err::PyError)
    # PyCall keeps the traceback apart from the exception.
    PyCall.ispynull(err.traceback) || (err.val.__traceback__ = err.traceback)
    return err.val
end

PyBridge.isreleasable(::PyObject) = true
PyBridge.isforeign(::PyObject) = true

function PyBridge.release!(x::PyObject)
    any(name -> x === getfield(PyCall, name), (:builtin, :inspect)) && return nothing
    PyBridge.guarded(() -> copy!(x, PyObject(PyCall.PyPtr(PyBridge.tombstone()))))
    return nothing
end

to_pycall(x) = PyBridge.cross(() -> PyObject(PyCall.PyPtr(PyBridge.to_python(x))))

PyCall.PyObject(x::Union{Object, Objective}) = to_pycall(x)

# A handle goes as a tensor. PyCall's own conversion would give NumPy its bare pointer, which no
# release could take back. The narrower methods outrank PyCall's for strided arrays.
const RegularView{T} = SubArray{
    T,
    <:Any,
    <:PackedHandle,
    <:Tuple{Vararg{PyBridge.RangeIndex}},
}

PyCall.PyObject(x::Union{Handle, ViewOf{Handle}}) = to_pycall(x)
PyCall.PyObject(x::PackedHandle{T}) where {T <: PyCall.PYARR_TYPES} = to_pycall(x)
PyCall.PyObject(x::PackedHandle{UInt8, 1}) = to_pycall(x)
PyCall.PyObject(x::RegularView{T}) where {T <: PyCall.PYARR_TYPES} = to_pycall(x)

function __init__()
    PyBridge.PYTHON.unmarked = true # its calls are compiled in, and cannot be wrapped
    path = something(PyCall.libpython, "") # no path when Python is the executable
    return PyBridge.offer_python(Libdl.dlopen(path))
end

end
