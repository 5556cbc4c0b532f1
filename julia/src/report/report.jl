# Julia's part of the report. The walk of Python's heap, and the tables, are `pybridge/_report`.

"The name in `Main` from which each lease and foreign wrapper can be reached."
function names_in_main()
    found = IdDict{Any, String}()
    for name in names(Main; all = true)
        isdefined(Main, name) && !Base.isdeprecated(Main, name) || continue
        for held in reachable(x -> x isa Lease || isforeign(x), getglobal(Main, name))
            get!(found, held, "Julia's Main.$name")
        end
    end
    return found
end

"Whether `x` is another package's wrapper of a Python object. Extensions add theirs."
isforeign(@nospecialize(x)) = false

"What Julia holds, as the `Hold`s of `pybridge/_report/roots.py`. It releases nothing."
function holdings()
    named = names_in_main()
    holds = Any[]
    for lease in reverse!(collect(Lease, LEASES))
        queued = lease.deferred
        kind = lease.tensor === DLPack.NO_EXPORT ? "a Julia Object" : "a Julia handle"
        name = queued ? "the release queue" : get(named, lease, kind)
        object = iszero(UInt(lease.object)) ? nothing : lease.object
        push!(
            holds,
            (name, object, lease.address, lease.nbytes, queued, site_text(lease.made)),
        )
    end
    ReturnQueue.peek() do block
        loan = loan_of(block)
        loan.nbytes === nothing && return nothing
        push!(
            holds,
            ("the release queue", nothing, loan.address, loan.nbytes, true, nothing),
        )
    end
    for (held, name) in named
        held isa Lease ||
            isreleased(held) ||
            push!(holds, (name, held, 0, 0, false, nothing))
    end
    return holds
end

function isreleased(@nospecialize(wrapper))
    try
        release!(as_object(wrapper))
        return false
    catch err
        err isa ReleasedError || rethrow()
        return true
    end
end

"How many collections Julia has run for any reason, and how many full ones for the bridge."
collections() = (Int(Base.gc_num().pause), LEDGER.full_collections)

"What [`report`](@ref) gives: `devices` and `holders` as named tuples. It shows as a table."
struct Report
    devices::Vector{NamedTuple}
    holders::Vector{NamedTuple}
    text::String
    html::String
end

Base.propertynames(::Report) = (:devices, :holders)
Base.show(io::IO, report::Report) = print(io, report.text)
Base.show(io::IO, ::MIME"text/html", report::Report) = print(io, report.html)

"""
    PyBridge.report() -> Report

Say how much memory each device has in use, who holds it in either language, and what frees it.
It frees nothing and pins nothing.
"""
report() = Report(ask(:report; receive = as_argument, quiet = true)...)

"""
    PyBridge.assert_no_leaks(f)

Run `f()`, and throw an `AssertionError` if it leaves more tensor memory, or more handles, held in
either language. Both collectors run first, so garbage is no leak. Returns `nothing`.
"""
function assert_no_leaks(f)
    check = keep(ask(:LeakCheck))
    try
        discarding(f)
        complaint = ask(:leak_complaint, check)
        complaint === nothing || throw(AssertionError(complaint))
    finally
        release!(check)
    end
    return nothing
end

# A frame of its own, which is gone with its temporaries by the time of the collection.
@noinline discarding(f) = (f(); nothing)
