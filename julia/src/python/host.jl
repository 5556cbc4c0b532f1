# Bringing Python up, or joining one that runs, and knowing which thread may enter it.

mutable struct Host
    offered::Ptr{Cvoid} # the library of an interpreter that someone else started
    owner::Int          # the id of the thread that may enter Python; 0 before the start
    finished::Bool
end

const HOST = Host(C_NULL, 0, false)

function on_owner_thread()
    return Threads.threadid() == HOST.owner &&
        !HOST.finished &&
        CPython.PyGILState_Check() == 1
end

require_owner_thread() = on_owner_thread() ? nothing : throw_not_owner()

@noinline function throw_not_owner()
    HOST.finished && throw(SetupError("Python has shut down. Call it before the exit."))
    throw(ThreadError(
        "Python can be entered only from the thread that started it, with the GIL held. " *
            "Borrow and call on the main task; other tasks may read and write the handles.",
    ))
end

function attach_on_owner()
    HOST.owner == 0 && attach()
    require_owner_thread()
    current_task().sticky = true # its scopes must end on this thread
    return nothing
end

"The first step of everything that needs Python, but for the report, which must change nothing."
function enter_python()
    attach_on_owner()
    return drain!()
end

"The first step of a user's call across the bridge."
function enter_bridge()
    enter_python()
    return pulse(AT_CALL)
end

"Use the running interpreter in `library` instead of starting one."
function offer_python(library::Ptr{Cvoid})
    if HOST.owner != 0 && !CPython.isbound(library)
        throw(SetupError(
            "a second Python was loaded after PyBridge had attached to another. Load " *
                "PythonCall before the first PyBridge call, or import juliacall before pybridge.",
        ))
    end
    HOST.owner == 0 && CPython.bind!(library)
    HOST.offered = library
    return nothing
end

isprecompiling() = ccall(:jl_generating_output, Cint, ()) == 1

"Attach to a Python that another package runs, if this thread may, but start none."
function join_offered_python()
    HOST.owner == 0 && HOST.offered != C_NULL && !isprecompiling() || return nothing
    CPython.PyGILState_Check() == 1 && attach()
    return nothing
end

function attach()
    if isprecompiling()
        throw(SetupError(
            "Python cannot be used during precompilation, because a handle or an Object " *
                "would not survive it. Move this call into `__init__` or a function.",
        ))
    end
    started = HOST.offered == C_NULL
    if started
        Threads.threadid() == 1 || throw_not_owner()
        start_python()
    else
        CPython.PyGILState_Check() == 1 || throw_not_owner()
    end
    HOST.owner = Threads.threadid()
    atexit(started ? stop_python : leave_python)
    return nothing
end

leave_python() = (HOST.finished = true; nothing)

function stop_python()
    on_owner_thread() && CPython.Py_FinalizeEx()
    return leave_python()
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
    get!(
        ENV,
        "JULIA_PYTHONCALL_EXE",
        executable,
    ) # so that a later PythonCall joins this Python
    return nothing
end

"The path of one of this package's Python files."
python_file(name::String) = joinpath(pkgdir(@__MODULE__), "python", name * ".py")

"The executable of the Python to start, and its opened library."
function find_python()
    cure = "Set PYBRIDGE_PYTHON to the executable of a Python that has torch."
    chosen = get(ENV, "PYBRIDGE_PYTHON", "")
    command = isempty(chosen) ? (Sys.iswindows() ? "python" : "python3") : chosen
    # `Sys.which` may resolve links, which would leave a virtual environment.
    Sys.which(command) === nothing &&
        throw(SetupError("found no Python at `$command`. $cure"))
    answer, complaint = IOBuffer(), IOBuffer()
    probe = pipeline(
        `$command $(python_file("probe"))`;
        stdout = answer,
        stderr = complaint,
    )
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
