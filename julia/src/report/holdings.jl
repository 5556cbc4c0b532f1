# Who in Julia holds Python's objects, tensors and large arrays. None of this collects or releases.

"Whether `x` is another package's wrapper of a Python object. Extensions add theirs."
isforeign(@nospecialize(x)) = false

"Other packages' tables from a `WeakRef` of an array to what keeps its memory. Extensions add theirs."
const ATTACHMENTS = IdDict[]

"The packages whose globals hold things for others, and so are the last to be blamed."
const BRIDGES = (:PyBridge, :PythonCall, :PyCall, :DLPack)

const LEAST_ARRAY, LEAST_TOTAL = 256, 2^20 # bytes; less is bookkeeping, not data

function entries(table::IdDict)
    enable_finalizers(false) # they delete from it
    try
        return collect(table)
    finally
        enable_finalizers(true)
    end
end

"A search, and the `Hold`s of `pybridge/_report/julia.py` that it has found."
Base.@kwdef struct Survey
    holds::Vector{Any} = []
    reached::Base.IdSet{Any} = Base.IdSet{Any}()
    attached::IdDict{Any, Any} = IdDict(
        reference.value => held
        for table in ATTACHMENTS
        for (reference, held) in entries(table)
    )
end

is_plain_array(@nospecialize(x)) = x isa Buffer && isbitstype(eltype(x))

function add!(survey::Survey, name::String, kind::String, @nospecialize(held))
    push!(survey.reached, held)
    hold = if held isa Lease
        (held.holds == 0 || held.deferred) && kind != "queued" && return nothing
        object = iszero(UInt(held.object)) ? nothing : held.object
        (object, held.address, held.nbytes, false, site_text(held.made))
    elseif held isa Buffer
        (nothing, UInt(pointer(held)), sizeof(held), true, nothing)
    else
        isreleased(held) && return nothing
        (held, 0, 0, false, nothing)
    end
    push!(survey.holds, (name, kind, hold...))
    return nothing
end

"The arrays in `root` with no container on the way that could be emptied."
fixed_arrays(@nospecialize(root)) = reachable(is_plain_array, root; inside = !ismutable)

"Add what `root` holds, each under the `name` of it."
function search!(name, survey::Survey, kind::String, @nospecialize(root))
    is_attached(x) = ismutable(x) && haskey(survey.attached, x)
    wanted(x) = x isa Lease || isforeign(x) || is_plain_array(x) || is_attached(x)
    inside(@nospecialize(x)) = !any(table -> table === x, ATTACHMENTS)
    found = reachable(wanted, root; inside, skips = x -> x isa Union{Boundless, WeakRef})
    is_data(x) = is_plain_array(x) && sizeof(x) >= LEAST_ARRAY
    has_data = sum(x -> is_data(x) ? sizeof(x) : 0, found; init = 0) >= LEAST_TOTAL
    permanent = Base.IdSet{Any}(kind == "constant" ? fixed_arrays(root) : ())
    for x in found
        held = is_attached(x) ? survey.attached[x] : x
        held isa Buffer && !(has_data && is_data(held)) ||
            add!(survey, name(held), held in permanent ? "constant array" : kind, held)
    end
    return nothing
end

function search_globals!(survey::Survey, mod::Module, kind::String)
    for name in names(mod; all = true)
        isdefined(mod, name) && !isdeprecated(mod, name) || continue
        value = getglobal(mod, name)
        if !(value isa Module)
            own_kind = kind == "global" && isconst(mod, name) ? "constant" : kind
            search!(Returns("Julia's $mod.$name"), survey, own_kind, value)
        elseif value !== mod && parentmodule(value) === mod && nameof(value) === name
            search_globals!(survey, value, kind)
        end
    end
    return nothing
end

"The modules that hold what a program made: not Julia's own, but for the REPL's `ans` and `err`."
function program_modules()
    is_installed(mod) = !startswith(something(pathof(mod), Sys.STDLIB), Sys.STDLIB)
    return [Main; MainInclude; filter(is_installed, loaded_modules_array())]
end

function nameless(@nospecialize(held))
    held isa Lease &&
        return held.tensor === DLPack.NO_EXPORT ? "a Julia Object" : "a Julia handle"
    return "$(held isa Buffer ? "an array" : "a $(nameof(typeof(held)))") in a running Julia function"
end

"Whether Python's objects may have wrappers that cannot be listed, and all that Julia holds."
function holdings()
    survey = Survey()
    for mod in program_modules()
        search_globals!(survey, mod, nameof(mod) in BRIDGES ? "bridge" : "global")
    end
    for lease in reverse!(collect(Lease, LEASES))
        if lease.deferred
            add!(survey, "the release queue", "queued", lease)
        elseif !(lease in survey.reached)
            is_kept = lease.scope !== UNSCOPED || lease.holds > 1
            add!(survey, nameless(lease), is_kept ? "running" : "uncollected", lease)
        end
    end
    ReturnQueue.peek() do block
        (; address, nbytes) = loan_of(block)
        nbytes === nothing && return nothing
        hold = ("the release queue", "queued", nothing, address, nbytes, false, nothing)
        push!(survey.holds, hold)
    end
    has_wrappers = any(mod -> nameof(mod) in (:PythonCall, :PyCall), program_modules())
    return has_wrappers, survey.holds
end

"What a Julia value holds, of which Python has a wrapper."
function holdings(@nospecialize(wrapper))
    survey = Survey()
    unwrapped = wrapper isa Object ? [unwrap(wrapper) for unwrap in UNWRAPPERS] : wrapper
    wrapper isa Object && release!(wrapper)
    search!(nameless, survey, "bridge", unwrapped)
    return survey.holds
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
