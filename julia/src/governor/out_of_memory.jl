"The errors that `err` carries from other tasks or files."
carried_errors(@nospecialize(err)) = ()
carried_errors(err::Union{LoadError, InitError}) = (err.error,)
carried_errors(err::CapturedException) = (err.ex,)
carried_errors(err::CompositeException) = err.exceptions
carried_errors(err::TaskFailedException) = (err.task.result,)

function is_out_of_memory(@nospecialize(err))
    err isa Union{OutOfMemoryError, MemoryExhaustedError} && return true
    nameof(typeof(err)) === :OutOfGPUMemoryError && return true # of whichever GPU package
    any(is_out_of_memory, carried_errors(err)) && return true
    exception = wrapped_exception(err)
    return exception !== nothing && ask(:is_out_of_memory, exception; quiet = true)
end

"""
    PyBridge.retry_on_oom(f)

Return `f()`. If that runs out of memory, in either language, [`reclaim`](@ref) and call it once
more, so `f` must be safe to repeat. A second failure throws `MemoryExhaustedError`, which says what
holds the memory.
"""
function retry_on_oom(f)
    connect_halves() # now, while there is memory to do it
    try
        return f()
    catch err
        is_out_of_memory(err) || rethrow()
        forget_frames(err)
    end
    reclaim()
    try
        return f()
    catch err
        !(err isa MemoryExhaustedError) && is_out_of_memory(err) || rethrow()
        cause = first(eachsplit(sprint(showerror, err), '\n'))
        forget_frames(err)
        throw(MemoryExhaustedError("$cause\n$(ask(:holders; quiet = true))"))
    end
end

"Drop the locals of the Python frames that `err` holds, which may outlast the `catch`."
function forget_frames(@nospecialize(err))
    exception = wrapped_exception(err)
    return exception === nothing || ask(:clear_frames, exception; quiet = true)
end
