const TRACING = Ref(false)

"""
    PyBridge.trace!(enabled = true)

Record the lines where each handle and `Object` is made and released, as `PYBRIDGE_TRACE=1` does.
The report and `ReleasedError` then name them. It slows each exchange.
"""
trace!(enabled::Bool = true) = (TRACING[] = enabled; nothing)

"Where something happened. Julia's stack is kept raw, since naming its frames is slow."
struct Site
    backtrace::Vector{Union{Ptr{Nothing}, InterpreterIP}}
    python::Union{Nothing, String}
end

function isusers(frame::Base.StackTraces.StackFrame)
    file = String(frame.file)
    library = ("./", Sys.STDLIB, dirname(@__DIR__), joinpath(pkgdir(@__MODULE__), "ext"))
    entered = startswith(file, "./REPL[") || file in ("./seval", "./none")
    return entered || !any(folder -> startswith(file, folder), library)
end

site_text(::Nothing) = nothing

"The innermost line of the user's own, in whichever language."
function site_text(site::Site)
    for frame in stacktrace(site.backtrace)
        frame.func === :answer_python && break
        isusers(frame) &&
            return string(chopprefix(String(frame.file), "./"), ':', frame.line)
    end
    return site.python
end

"What `ReleasedError` says of the sites where a lease began and ended."
function history(sites...)
    made, released = map(site_text, sites)
    made === nothing &&
        return "To see where, set PYBRIDGE_TRACE=1 or call `PyBridge.trace!()`."
    return "It was made at $made" *
        (released === nothing ? "." : " and released at $released.")
end
