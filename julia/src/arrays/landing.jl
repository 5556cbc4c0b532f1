# Running the kernels that wait. As many as share no memory go to Python in one call.

"Disjoint ranges of addresses, in order."
const Spans = Vector{Span}

touched(spans::Spans, range::Span) = searchsorted(
    spans,
    range;
    lt = (a, b) -> a.stop <= b.start,
)

"Add the memory of `operands` to `spans`, and say whether none of it was there."
function claim!(spans::Spans, operands::Vector{Operand})
    ranges = Span[byte_range(a) for a in operands if a.storage.address != 0]
    filter!(range -> range.start < range.stop, ranges)
    any(range -> !isempty(touched(spans, range)), ranges) && return false
    for range in ranges
        # One kernel's operands may overlap each other.
        among = touched(spans, range)
        start = minimum(i -> spans[i].start, among; init = range.start)
        stop = maximum(i -> spans[i].stop, among; init = range.stop)
        insert!(deleteat!(spans, among), first(among), Span(start, stop))
    end
    return true
end

function program_of(kernel::Kernel)
    program = Program()
    stores = Tuple{Int, Int}[]
    for (target, value) in kernel.stores
        is_wanted(target.storage) &&
            push!(stores, (position!(program, target), line!(program, value)))
    end
    foreach(store -> write_line!(program, :store, Nothing, store...), stores)
    return program
end

"Run the first kernel that waits, with those after it that may run in any order, and the actions among them."
function land_group!(backlog::Backlog)
    (; queue) = backlog
    programs, spans, taken = Program[], Spans(), 0
    for entry in queue
        # A temporary must go before the next is allocated, and an action must read what is due.
        is_last = entry isa Kernel ?
            any(
                storage -> storage.tensor === nothing && is_wanted(storage),
                storages_of(entry),
            ) :
            !isempty((entry::Action).storages)
        if entry isa Kernel
            program = program_of(entry)
            claim!(spans, program.operands) || break
            isempty(program.operands) || push!(programs, program)
        end
        taken += 1
        is_last && break
    end
    for entry in view(queue, 1:taken)
        entry isa Kernel &&
            foreach(store -> begin_write!(first(store).storage), entry.stores)
    end
    isempty(programs) || ask_torch(:run_kernels, jobs_of(programs), backlog.is_update)
    for entry in splice!(queue, 1:taken)
        entry isa Action && entry.f()
        after_use!(entry)
    end
    return nothing
end

"A text, scalars and loops for each set of `programs` that differ only in their memory."
function jobs_of(programs::Vector{Program})
    alike = Dict{Alike, Vector{Any}}()
    jobs = Any[]
    for program in programs
        loops = get!(alike, Alike(program)) do
            last(last(push!(jobs, (text_of(program), program.scalars, Any[]))))
        end
        push!(loops, loop_of(program))
    end
    return jobs
end

struct Alike
    program::Program
end

function Base.hash((; program)::Alike, seed::UInt)
    return foldl(
        (h, x) -> hash(objectid(x), h),
        program.scalars;
        init = hash(length(program.lines), seed),
    )
end

function Base.:(==)(ours::Alike, theirs::Alike)
    a, b = ours.program, theirs.program
    is_alike(x, y) = x.storage.dtype == y.storage.dtype &&
        x.storage.place.device == y.storage.place.device
    return length(a.lines) == length(b.lines) &&
        all(i -> a.lines[i] === b.lines[i], eachindex(a.lines)) &&
        all(i -> a.scalars[i] === b.scalars[i], eachindex(a.scalars)) &&
        all(i -> is_alike(a.operands[i], b.operands[i]), eachindex(a.operands))
end
