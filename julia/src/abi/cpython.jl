# fatou-ignore-file discouraged-function: this file owns a C ABI

"""
The part of CPython's C API that the bridge speaks, bound at run time by [`bind!`](@ref).

Functions keep their C names and conventions. The caller holds the GIL.
"""
module CPython

using ..PyBridge: fieldindex
using ..Runtime: @outside
using Libdl: dlsym

"The pointee of `PyObject *`. Its layout is never read."
struct PyObject end

const PyPtr = Ptr{PyObject}
const NULL = PyPtr(0)

# name => (result, arguments...)
const FUNCTIONS = (
    :Py_IsInitialized => (Cint,),
    :Py_InitializeEx => (Cvoid, Cint),
    :Py_FinalizeEx => (Cint,),
    :Py_DecodeLocale => (Ptr{Cwchar_t}, Cstring, Ptr{Csize_t}),
    :Py_SetProgramName => (Cvoid, Ptr{Cwchar_t}),
    :Py_CompileString => (PyPtr, Cstring, Cstring, Cint),
    :Py_IncRef => (Cvoid, PyPtr),
    :Py_DecRef => (Cvoid, PyPtr),
    :PyGILState_Check => (Cint,),
    :PyGILState_Ensure => (Cint,),
    :PyGILState_Release => (Cvoid, Cint),
    :PyEval_SaveThread => (Ptr{Cvoid},),
    :PyEval_RestoreThread => (Cvoid, Ptr{Cvoid}),
    :PyErr_CheckSignals => (Cint,),
    :PyErr_SetInterrupt => (Cvoid,),
    :PyImport_ImportModule => (PyPtr, Cstring),
    :PyImport_GetModuleDict => (PyPtr,),
    :PyImport_ExecCodeModule => (PyPtr, Cstring, PyPtr),
    :PyErr_Occurred => (PyPtr,),
    :PyErr_Clear => (Cvoid,),
    :PyErr_Fetch => (Cvoid, Ref{PyPtr}, Ref{PyPtr}, Ref{PyPtr}),
    :PyErr_NormalizeException => (Cvoid, Ref{PyPtr}, Ref{PyPtr}, Ref{PyPtr}),
    :PyErr_SetObject => (Cvoid, PyPtr, PyPtr),
    :PyErr_SetString => (Cvoid, PyPtr, Cstring),
    :PyException_SetTraceback => (Cint, PyPtr, PyPtr),
    :PyObject_Type => (PyPtr, PyPtr),
    :PyType_IsSubtype => (Cint, PyPtr, PyPtr),
    :PyObject_GetAttrString => (PyPtr, PyPtr, Cstring),
    :PyObject_SetAttrString => (Cint, PyPtr, Cstring, PyPtr),
    :PyObject_HasAttrString => (Cint, PyPtr, Cstring),
    :PyObject_Call => (PyPtr, PyPtr, PyPtr, PyPtr),
    :PyObject_CallOneArg => (PyPtr, PyPtr, PyPtr),
    :PyObject_GetAttr => (PyPtr, PyPtr, PyPtr),
    :PyObject_Repr => (PyPtr, PyPtr),
    :PyObject_Size => (Int, PyPtr),
    :PyObject_GetItem => (PyPtr, PyPtr, PyPtr),
    :PyObject_SetItem => (Cint, PyPtr, PyPtr, PyPtr),
    :PyObject_GetIter => (PyPtr, PyPtr),
    :PyIter_Next => (PyPtr, PyPtr),
    :PyList_GetItem => (PyPtr, PyPtr, Int),
    :PySequence_Tuple => (PyPtr, PyPtr),
    :PyMapping_Items => (PyPtr, PyPtr),
    :PyTuple_New => (PyPtr, Int),
    :PyTuple_Size => (Int, PyPtr),
    :PyTuple_GetItem => (PyPtr, PyPtr, Int),
    :PyTuple_SetItem => (Cint, PyPtr, Int, PyPtr),
    :PySequence_List => (PyPtr, PyPtr),
    :PyDict_New => (PyPtr,),
    :PyDict_Size => (Int, PyPtr),
    :PyDict_GetItemString => (PyPtr, PyPtr, Cstring),
    :PyDict_SetItem => (Cint, PyPtr, PyPtr, PyPtr),
    :PyWeakref_NewRef => (PyPtr, PyPtr, PyPtr),
    :PyLong_FromLongLong => (PyPtr, Clonglong),
    :PyLong_FromString => (PyPtr, Cstring, Ptr{Cvoid}, Cint),
    :PyLong_AsLongLongAndOverflow => (Clonglong, PyPtr, Ref{Cint}),
    :PyLong_AsVoidPtr => (Ptr{Cvoid}, PyPtr),
    :PyNumber_ToBase => (PyPtr, PyPtr, Cint),
    :PyFloat_FromDouble => (PyPtr, Cdouble),
    :PyFloat_AsDouble => (Cdouble, PyPtr),
    :PyComplex_FromDoubles => (PyPtr, Cdouble, Cdouble),
    :PyComplex_RealAsDouble => (Cdouble, PyPtr),
    :PyComplex_ImagAsDouble => (Cdouble, PyPtr),
    :PyUnicode_DecodeUTF8 => (PyPtr, Ptr{UInt8}, Int, Cstring),
    :PyUnicode_AsEncodedString => (PyPtr, PyPtr, Cstring, Cstring),
    :PyBytes_AsString => (Ptr{UInt8}, PyPtr),
    :PyBytes_Size => (Int, PyPtr),
    :PyCapsule_New => (PyPtr, Ptr{Cvoid}, Ptr{UInt8}, Ptr{Cvoid}),
    :PyCapsule_IsValid => (Cint, PyPtr, Cstring),
    :PyCapsule_GetPointer => (Ptr{Cvoid}, PyPtr, Cstring),
    :PyCapsule_SetName => (Cint, PyPtr, Ptr{UInt8}),
    :PyCFunction_NewEx => (PyPtr, Ptr{Cvoid}, PyPtr, PyPtr),
    :PyCFunction_GetFunction => (Ptr{Cvoid}, PyPtr),
    :PyMethod_Function => (PyPtr, PyPtr),
)

# Statically allocated objects: name => symbol
const OBJECTS = (
    :None => :_Py_NoneStruct,
    :True => :_Py_TrueStruct,
    :False => :_Py_FalseStruct,
    :int => :PyLong_Type,
    :float => :PyFloat_Type,
    :complex => :PyComplex_Type,
    :str => :PyUnicode_Type,
    :tuple => :PyTuple_Type,
    :list => :PyList_Type,
    :dict => :PyDict_Type,
    :capsule => :PyCapsule_Type,
    :builtin => :PyCFunction_Type,
    :method => :PyMethod_Type,
    :def => :PyFunction_Type,
)

@eval mutable struct Table
    $((:($name::Ptr{Cvoid}) for (name, _) in FUNCTIONS)...)
    $((:($name::PyPtr) for (name, _) in OBJECTS)...)
    RuntimeError::PyPtr
    Table() = new()
end

"The addresses in the running interpreter, such as `py.None` and `py.dict`."
const py = Table()

"Whether the C function `name` never runs Python code, which may hand the GIL to another thread."
function keeps_gil(name::Symbol)
    brief = r"IncRef|_Check$|_Type$|IsSubtype|(Tuple|Dict|Bytes)_Size|(Tuple|List)_GetItem|Long_|Capsule_[IGS]|Occurred|_(Get)?Function$"
    return occursin(brief, String(name))
end

for (name, (result, types...)) in FUNCTIONS
    args = [Symbol(:arg, i) for i in eachindex(types)]
    call = :(ccall(py.$name, $result, ($(types...),), $(args...)))
    @eval $name($(args...)) = $(keeps_gil(name) ? call : :(@outside $call))
end

"Point every function of this module at the loaded `library`."
function bind!(library::Ptr{Cvoid})
    for (name, _) in FUNCTIONS
        setfield!(py, name, dlsym(library, name))
    end
    for (name, symbol) in OBJECTS
        setfield!(py, name, PyPtr(dlsym(library, symbol)))
    end
    py.RuntimeError = unsafe_load(Ptr{PyPtr}(dlsym(library, :PyExc_RuntimeError)))
    return nothing
end

"Whether `library` is the one that is bound, whichever handle it was opened by."
isbound(library::Ptr{Cvoid}) = PyPtr(dlsym(library, :_Py_NoneStruct)) == py.None

struct PyStatus
    kind::Cint
    func::Ptr{UInt8}
    message::Ptr{UInt8}
    code::Cint
end

"Start the interpreter as `executable` would start, so that its virtual environment counts."
function initialize(library::Ptr{Cvoid}, executable::String)
    # Unlike the embedding default, the command line's configuration turns the C locale to UTF-8.
    config = zeros(Cint, 64)
    ccall(dlsym(library, :PyPreConfig_InitPythonConfig), Cvoid, (Ptr{Cint},), config)
    ccall(dlsym(library, :Py_PreInitialize), PyStatus, (Ptr{Cint},), config)
    Py_SetProgramName(Py_DecodeLocale(executable, C_NULL))
    Py_InitializeEx(0)
    return nothing
end

incref(ptr::PyPtr) = (Py_IncRef(ptr); ptr)

"The type of `ptr`, as a borrowed reference."
function type_of(ptr::PyPtr)
    type = PyObject_Type(ptr)
    ccall(py.Py_DecRef, Cvoid, (PyPtr,), type) # never the last, so this runs nothing
    return type
end

isinstance(ptr::PyPtr, type::PyPtr) = PyType_IsSubtype(type_of(ptr), type) == 1

"An address that is the same whenever the same code is called, though bound methods come and go."
function code_of(callable::PyPtr)
    type = type_of(callable)
    type == py.method && return UInt(PyMethod_Function(callable))
    type == py.builtin && return UInt(PyCFunction_GetFunction(callable))
    return UInt(type == py.def ? callable : type)
end

hasattr(ptr::PyPtr, name::String) = PyObject_HasAttrString(ptr, name) == 1
bytes_to_string(ptr::PyPtr) = unsafe_string(PyBytes_AsString(ptr), PyBytes_Size(ptr))

"A pointer to `name` that stays valid for good, as capsules and method tables require."
static_name(name::Symbol) = Base.unsafe_convert(Ptr{UInt8}, name)

"The address of a field, for Python's `ctypes`. Whoever is given it must root `object`."
function field_address(object::T, name::Symbol) where {T}
    return UInt(pointer_from_objref(object)) + fieldoffset(T, fieldindex(T, name))
end

"Clear the error indicator, and return the exception (a new reference) or `NULL`."
function fetch_exception()
    type, value, traceback = Ref(NULL), Ref(NULL), Ref(NULL)
    PyErr_Fetch(type, value, traceback)
    type[] == NULL && return NULL
    PyErr_NormalizeException(type, value, traceback)
    traceback[] == NULL || PyException_SetTraceback(value[], traceback[])
    Py_DecRef(type[])
    Py_DecRef(traceback[])
    return value[]
end

struct PyMethodDef
    name::Ptr{UInt8}
    body::Ptr{Cvoid}
    flags::Cint
    doc::Ptr{UInt8}
end

const METH_VARARGS = 1

"A Python function that runs the C function `body(self, arguments)`."
function new_function(name::Symbol, body::Ptr{Cvoid})
    definition = Ptr{PyMethodDef}(Libc.malloc(sizeof(PyMethodDef)))
    unsafe_store!(definition, PyMethodDef(static_name(name), body, METH_VARARGS, C_NULL))
    return PyCFunction_NewEx(definition, NULL, NULL)
end

end

using .CPython: NULL, PyPtr, incref, isinstance, py
