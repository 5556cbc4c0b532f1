# The calls into Python that `ownership/watch.jl` describes.

"Before the user's Python code runs, by whichever way."
@inline function before_python()
    has_writes() && guarded(report_writes)
    PYTHON_RUNS[] += 1
    return nothing
end

function report_writes()
    failure = nothing
    for lease::Lease in take_written()
        try
            report_write(lease)
        catch err
            # A Ctrl-C that came during the update is raised here, and must not lose that update.
            err isa InterruptException && report_write(lease)
            failure = something(failure, err)
        end
    end
    return failure === nothing ? nothing : throw(failure)
end

function report_write(lease::Lease)
    lease.source == NULL && return nothing
    result = is_watched(lease) ?
        call(:after_write, lease.source, is_stale(lease), lease.escaped) :
        CPython.PyObject_CallOneArg(python(:note_write), lease.source)
    return CPython.Py_DecRef(checked(result))
end

@noinline function take_in_changes(lease::Lease)
    lease.live && can_enter() || return nothing
    return guarded() do
        lease.link == 0 ||
            report_writes() # or the write would pass for one that came after this
        CPython.Py_DecRef(call(:before_use, lease.source, PYTHON_RUNS[]))
        lease.seen = PYTHON_RUNS[]
        nothing
    end
end

"Before a pointer is given out. Only a checksum can tell whether it is then written through."
@inline function note_pointer(lease::Lease)
    check_unlocked(lease)
    catch_up(lease)
    return lease.link != 0 || lease.exposed ? nothing : expose(lease)
end

@noinline function expose(lease::Lease)
    if lease.nbytes >= 2^16 && !is_watched(lease) && can_enter()
        guarded(() -> consume(as_result, call(:may_be_saved, lease.source))) ||
            return nothing
    end
    before, lease.exposed = checksum(lease), true
    @lock EXPOSED.lock push!(EXPOSED.leases, lease => before)
    return nothing
end
