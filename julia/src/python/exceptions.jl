# Errors keep their type, text and stack across the border, and come home as themselves.

"""
    PyBridge.PythonError

A Python exception, as its `type` name, `message` and `traceback` text. `exception` is the
`Object` itself, which lasts as long as the task's outermost scope. The locals of the failed
frames are dropped, so a caught error pins no tensor.
"""
struct PythonError <: Exception
    type::String
    message::String
    traceback::String
    exception::Object
end

function Base.showerror(io::IO, err::PythonError)
    print(io, "PythonError: ", err.type, ": ", err.message)
    if err.message == "No module named 'torch'"
        cure = PYTHON.offered ? "Install it there, or choose another Python." : GET_TORCH
        print(io, "\nThe Python in use is ", PYTHON.executable, ". ", cure)
    end
    isempty(err.traceback) || print(io, "\n\n", err.traceback)
    return nothing
end

function PythonError(exception::PyPtr)
    describe = python(:describe)
    # `describe` fails only if Python is out of stack or memory, or is interrupted.
    description = consume(new_tuple((exception,), Outbound())) do args
        CPython.PyObject_Call(describe, args, NULL)
    end
    CPython.PyErr_Clear()
    type, message, traceback = description == NULL ?
        ("Exception", "(Python could not describe it)", "") :
        consume(as_result, description)
    object = Object(incref(exception), outermost_scope())
    return PythonError(type, message, traceback, object)
end

"Throw the error that Python has set."
@noinline function throw_python_error()
    exception = CPython.fetch_exception()
    exception == NULL && error("a Python call failed and set no exception")
    err = PythonError(exception)
    original = consume(ptr -> julia_counterpart(ptr, err), exception)
    original === nothing && throw(err)
    release!(err.exception)
    original isa Some || throw(original)
    # Thrown while `err` is handled, so that the stacks in between are shown as its cause.
    try
        throw(err)
    catch
        throw(something(original))
    end
end

"The Julia error that `exception` stands for, if any. One that began in Julia is a `Some`."
function julia_counterpart(exception::PyPtr, err::PythonError)
    err.type == "KeyboardInterrupt" && return InterruptException()
    isinstance(exception, python(:Refusal)) && return ExchangeError(err.message)
    halves_connected() && isinstance(exception, HALF.JuliaError) || return nothing
    return consume(attribute(exception, :exception)) do original
        isinstance(original, HALF.JuliaValue) ? Some(as_julia_value(original)) : nothing
    end
end

"The Python exception that `err` wraps, in any package's wrapper, or `nothing`. Extensions add theirs."
wrapped_exception(@nospecialize(err)) = nothing
wrapped_exception(err::PythonError) = lease_of(err.exception).live ? err.exception : nothing

"Julia's frames, from the throw down to where Python called, less the bridge's plumbing."
function format_stack(backtrace)
    frames = Base.StackTraces.StackFrame[]
    # Lazily, since naming a frame is slow, and a deep recursion has tens of thousands.
    for frame in Iterators.flatten(stacktrace(backtrace[i:i]) for i in eachindex(backtrace))
        frame.func in (:run_for_python, :answer_python) && break
        startswith(String(frame.file), @__DIR__) ||
            length(push!(frames, frame)) < 200 ||
            break
    end
    return join(("  [$i] $frame" for (i, frame) in enumerate(frames)), '\n')
end

"""
A Julia error in Python's form, on its way out. It is set as Python's error last of all, because
the releases on the way run Python code, which must not find an error set.
"""
struct ForPython <: Exception
    exception::PyPtr # a new reference, or `NULL` if the error could not be described
end

for_python(err::ForPython, _) = err

function for_python(@nospecialize(err), backtrace)
    convert() = Base.invokelatest(python_exception, innermost(err), backtrace)
    try
        return ForPython(guarded(convert))
    catch failure
        # such as Python's RecursionError, which is then the news
        is_pythons = failure isa PythonError && can_enter()
        return ForPython(is_pythons ? new_reference(failure.exception) : NULL)
    end
end

function python_exception(@nospecialize(err), backtrace)
    err isa InterruptException && return call(:KeyboardInterrupt)
    stack = format_stack(backtrace)
    wrapped = wrapped_exception(err)
    wrapped === nothing || return call(:passed_through_julia, wrapped, stack)
    type = String(nameof(typeof(err)))
    message = try
        sprint(showerror, err; context = :limit => true)
    catch
        "(its showerror method failed)"
    end
    return call(:JuliaError, type, message, stack, Opaque(err))
end

function raise(err::ForPython)
    if err.exception == NULL
        CPython.PyErr_SetString(py.RuntimeError, "Julia threw an error that it cannot show")
    else
        CPython.PyErr_SetObject(CPython.type_of(err.exception), err.exception)
        CPython.Py_DecRef(err.exception)
    end
    return NULL
end

# The stack already names the file and line that a `LoadError` adds.
innermost(@nospecialize(err)) = err isa LoadError ? innermost(err.error) : err
