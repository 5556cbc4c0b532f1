# The report as Julia's users see it. The walk of Python's heap, and the tables, are `pybridge/_report`.

"How many collections Julia has run for any reason, and how many full ones for the bridge."
collections() = (Int(gc_num().pause), LEDGER.full_collections)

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
It frees nothing and keeps nothing alive. The result shows as a table. Its `devices` and `holders`
are named tuples, with the fields of Python's `DeviceUse` and `Holder`.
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
