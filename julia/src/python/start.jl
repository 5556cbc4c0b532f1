# Bringing Python up, or joining one that runs, and parting from it.

Base.@kwdef mutable struct Interpreter
    offered::Bool = false # whether someone else has started it
    running::Bool = false
    finished::Bool = false
    unmarked::Bool = false # whether a thread may be in Python with no `Runtime.@outside`
    executable::String = ""
    fault::String = "Python could not import pybridge. Run `python -m pybridge doctor`."
end

const PYTHON = Interpreter()

const GET_TORCH = "Set PYBRIDGE_PYTHON to the executable of a Python that has torch, or " *
    "load PythonCall before PyBridge's first call: by default it installs one."

"Use the running interpreter in `library` instead of starting one."
function offer_python(library::Ptr{Cvoid})
    if PYTHON.running && !CPython.isbound(library)
        throw(SetupError(
            "a second Python was loaded after PyBridge had attached to another. Load " *
                "PythonCall before the first PyBridge call, or import juliacall before pybridge.",
        ))
    end
    PYTHON.running || CPython.bind!(library)
    PYTHON.offered = true
    return nothing
end

"Attach to a Python that another package runs, if this thread may, but start none."
function join_offered_python()
    PYTHON.running ||
        PYTHON.finished ||
        !PYTHON.offered ||
        isprecompiling() ||
        has_gil() && attach()
    return nothing
end

function attach()
    if isprecompiling() && JLOptions().incremental == 0
        throw(SetupError(
            "Python cannot be used while a system image is built, because the image would " *
                "keep its addresses. Move this call into `__init__` or a function.",
        ))
    end
    started = !PYTHON.offered
    (started ? Threads.threadid() == 1 : has_gil()) || throw_not_owner()
    started && start_python()
    PYTHON.running = true
    python_is_first = guarded() do
        faults = fault_address(0), fault_address(1)
        has_handlers = JLOptions().handle_signals == 1
        import_half()
        PYTHON.executable = with_temporaries(
            () -> something(pyimport("sys").executable, ""),
        )
        consume(as_result, call(:share_process, faults, has_handlers))
    end
    # Python stays up to the end, since the cache may copy memory that it owns.
    isprecompiling() && return before_caching(guard_cache)
    python_is_first && print_through_python()
    Runtime.after_collections(hear_signals)
    atexit(status -> part_from_python(status, started, python_is_first))
    return nothing
end

function part_from_python(status::Cint, started::Bool, python_is_first::Bool)
    if can_enter()
        has_gil() || CPython.PyGILState_Ensure()
        deliver_quietly()
        # Base's hook waits for a task, which may need the main thread while that is in Python.
        waits(::H) where {H} = parentmodule(H) === Base && Task in fieldtypes(H)
        this_lane().adopted && filter!(!waits, atexit_hooks)
        started && CPython.Py_FinalizeEx()
        python_is_first && call(:exit_python, status) # returns if the exit is Python's own
    end
    PYTHON.running, PYTHON.finished = false, true
    return deliver_quietly()
end

function start_python()
    if get(ENV, "PYBRIDGE_HOST", "") ∉ ("", "direct", "juliacall")
        throw(SetupError("PYBRIDGE_HOST must be `direct` or `juliacall`, or be unset."))
    end
    executable, library = find_python()
    CPython.bind!(library)
    if CPython.Py_IsInitialized() != 0
        throw(SetupError(
            "another package has started Python, and PyBridge cannot share it. " *
                "Start Python through PythonCall or through PyBridge.",
        ))
    end
    CPython.initialize(library, executable)
    get!(ENV, "JULIA_PYTHONCALL_EXE", executable) # so that a later PythonCall joins it
    return nothing
end

"Let `using` find what `pybridge add` has installed, even if that happens later."
function use_pythons_project()
    project = consume(as_result, call(:project_to_load))
    project === nothing && return nothing
    # After an active project, such as juliacall's, whose packages are loaded already.
    insert!(LOAD_PATH, something(findfirst(==("@"), LOAD_PATH), 0) + 1, project)
    is_free = ACTIVE_PROJECT[] === nothing
    is_free && isfile(project, "Project.toml") && set_active_project(project)
    return nothing
end

"The path of a file in `pybridge/_hosts`, which is inside this package, or in a wheel beside it."
function python_file(name::String)
    inside = joinpath(pkgdir(@__MODULE__), "pysrc", "pybridge")
    return joinpath(
        isdir(inside) ? inside : dirname(pkgdir(@__MODULE__)),
        "_hosts",
        name * ".py",
    )
end

"The executable of the Python to start, and its opened library."
function find_python()
    cure = GET_TORCH
    chosen = get(ENV, "PYBRIDGE_PYTHON", "")
    command = isempty(chosen) ? (Sys.iswindows() ? "python" : "python3") : chosen
    # `Sys.which` may resolve links, which would leave a virtual environment.
    Sys.which(command) === nothing &&
        throw(SetupError("found no Python at `$command`. $cure"))
    answer, complaint = IOBuffer(), IOBuffer()
    script = python_file("probe")
    probe = pipeline(`$command $script`; stdout = answer, stderr = complaint)
    if !success(probe) || position(answer) == 0
        reason = strip(String(take!(complaint)))
        throw(SetupError("`$command` is not a Python that can be used. $reason\n$cure"))
    end
    executable, candidates... = split(String(take!(answer)), '\0')
    for path in candidates
        library = Libdl.dlopen(path, Libdl.RTLD_GLOBAL; throw_error = false)
        library === nothing || return String(executable), library
    end
    throw(SetupError(
        "$executable has no shared library (libpython) that Julia can load. Install it " *
            "(Debian: the libpython3 packages; conda: libpython; pyenv: rebuild with " *
            "--enable-shared), or set PYBRIDGE_PYTHON to a Python that has one.",
    ))
end
