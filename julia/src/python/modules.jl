# The Python code that Julia calls. The helpers in `python/` ship with this package, so that
# exchange works in any Python. `Objective`, `reclaim` and callbacks need the Python half.

const HELPERS = Dict{Tuple{Symbol, Symbol}, PyPtr}()
const HELPER_MODULES = Dict{Symbol, PyPtr}()

function helper_module(file::Symbol)
    return get!(HELPER_MODULES, file) do
        file === :exceptions || helper_module(:exceptions) # the others import it
        path = python_file(String(file))
        file_input = 257
        code = CPython.Py_CompileString(read(path, String), path, file_input)
        loaded = code == NULL ?
            NULL :
            CPython.PyImport_ExecCodeModule("_pybridge_$file", code)
        CPython.Py_DecRef(code)
        # Translating a Python error needs a helper, so this one cannot be translated.
        loaded == NULL || return loaded
        CPython.PyErr_Clear()
        throw(SetupError("Python could not load $path. Use Python 3.11 or later."))
    end
end

"What `python/<file>.py` defines as `name`. It is never freed."
function helper(file::Symbol, name::Symbol)
    return get!(() -> attribute(helper_module(file), name), HELPERS, (file, name))
end

"`pybridge._embedding` once the halves have met, and the classes that conversion looks for."
mutable struct PythonHalf
    embedding::PyPtr
    value_class::PyPtr
    symbol_class::PyPtr
    error_class::PyPtr
    objective_class::PyPtr
end

const HALF = PythonHalf(NULL, NULL, NULL, NULL, NULL)

halves_connected() = HALF.embedding != NULL

function install_advice()
    checkout = dirname(pkgdir(@__MODULE__))
    source = isfile(joinpath(checkout, "pyproject.toml")) ?
        checkout :
        "/path/to/a/pybridge/clone"
    command = Base.shell_escape(pyimport("sys").executable, "-m", "pip", "install", source)
    return "Install it with `$command`. Its distribution is pybridge-jl; the package called " *
        "pybridge on PyPI is unrelated."
end

function import_python_half()
    package = try
        pyimport("pybridge")
    catch err
        err isa PythonError && err.type == "ModuleNotFoundError" || rethrow()
        err.exception.name == "pybridge" || rethrow()
        nothing
    end
    if package === nothing || !hasproperty(package, :seval)
        throw(SetupError("this needs the Python half of pybridge. " * install_advice()))
    end
    ours, theirs = string(pkgversion(@__MODULE__)), package.__version__
    if ours != theirs
        throw(SetupError(
            "the halves differ: PyBridge $ours at $(pkgdir(@__MODULE__)) and pybridge " *
                "$theirs at $(package.__file__). Install both from one release, for example " *
                "by `Pkg.develop` of the folder that `pybridge julia-path` prints.",
        ))
    end
    return pyimport("pybridge._embedding")
end

"Import the Python half, check its version, and give it the way into Julia."
function connect_halves()
    halves_connected() && return nothing
    without_checks(() -> with_temporaries(introduce_halves))
    return nothing
end

function introduce_halves()
    embedding = import_python_half()
    embedding.connect(entry_points()..., Int(ReturnQueue.deleter()))
    HALF.value_class = new_reference(embedding.JuliaValue)
    HALF.symbol_class = new_reference(embedding.JuliaSymbol)
    HALF.error_class = new_reference(embedding.JuliaError)
    HALF.objective_class = new_reference(embedding.Objective)
    HALF.embedding = new_reference(embedding)
    return nothing
end

"Call a function of `pybridge._embedding`. Gives a new reference."
function call_half(name::Symbol, @nospecialize(args...))
    connect_halves()
    return consume(f -> call(f, args), attribute(HALF.embedding, name))
end
