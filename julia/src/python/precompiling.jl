# Python may run while a package precompiles, since its dependencies' `__init__` functions do. What
# must not happen is that the cache keeps a lease, whose addresses mean nothing to a later process.

"Call `f()` once the package's code has run, and before its cache is written."
function before_caching(f)
    @static if !isdefined(Compiler, :track_newly_inferred)
        atexit(f)
    else
        # Julia 1.10 runs its exit hooks too late, but it waits for tasks. The flag is set
        # while the package's code runs.
        @async begin
            while Compiler.track_newly_inferred.x
                sleep(0.02)
            end
            Base.invokelatest(f)
        end
    end
    return nothing
end

"Fail the precompilation if its cache would keep a lease."
function guard_cache()
    roots = filter!(!is_loaded_from_cache, loaded_modules_array())
    holders = mapreduce(lease_holders, vcat, roots; init = String[])
    # One that is hidden where we cannot look is then stored as released.
    for lease in LEASES
        lease.live, lease.scope = false, nothing
    end
    isempty(holders) && return nothing
    showerror(
        stderr,
        SetupError(
            "a handle or an Object cannot be used during precompilation as a lasting value, " *
                "because it would not survive it. One is held by $(join(holders, ", ")). Keep " *
                "it in a `Ref` that `__init__` fills, or make it in a function.\n",
        ),
    )
    # fatou-ignore discouraged-function: Julia would print an exit hook's error and go on
    return exit(1)
end

"A new cache only refers to a value from another, whatever has been put in that since."
function holds_lease(@nospecialize(root))
    skips(@nospecialize(x)) = x isa Union{Boundless, Task} || is_loaded_from_cache(x)
    on_python(@nospecialize(x)) = x isa Lease && (x.scope !== nothing || !x.live)
    return !isempty(reachable(on_python, root; skips))
end

"The globals of `parent` and of the modules in it that hold a lease, and the functions whose code does."
function lease_holders(parent::Module)
    holders = String[]
    for name in names(parent; all = true)
        isdefined(parent, name) && !isdeprecated(parent, name) || continue
        value = getglobal(parent, name)
        if value isa Module
            is_inner = value !== parent && parentmodule(value) === parent
            is_inner && append!(holders, lease_holders(value))
        elseif holds_lease(value) || value isa Function && code_holds_lease(value, parent)
            push!(holders, "`$parent.$name`")
        end
    end
    return holders
end

function code_holds_lease(@nospecialize(f), home::Module)
    return any(m -> isdefined(m, :roots) && holds_lease(m.roots), methods(f, home))
end
