# Changes the active project. The arguments are PyBridge's folder, then a `_Request` for each package.
using Pkg: Pkg

const FIELDS = (:name, :version, :url, :rev, :path, :subdir)

function specification(values)
    given = (field => value for (field, value) in zip(FIELDS, values) if !isempty(value))
    return Pkg.PackageSpec(; given...)
end

function change(bridge, arguments...)
    # In runs of one action, in the user's order, since a package may need an unregistered one.
    runs = Pair{String, Vector{Pkg.PackageSpec}}[]
    for (action, values...) in Iterators.partition(collect(arguments), 1 + length(FIELDS))
        if isempty(runs) || first(last(runs)) != action
            push!(runs, action => [])
        end
        push!(last(last(runs)), specification(values))
    end
    first(first(runs)) == "remove" && return Pkg.rm(last(only(runs)))
    # While PyBridge is there its version bounds count, and packages may depend on it.
    Pkg.develop(path = bridge, io = devnull)
    for (action, packages) in runs
        action == "add" ? Pkg.add(packages) : Pkg.develop(packages)
    end
    Pkg.precompile()
    # Left in, its entry would go stale when pybridge is upgraded.
    return Pkg.rm("PyBridge"; io = devnull)
end

Base.exit_on_sigint(false)
try
    change(ARGS...)
catch err
    showerror(stderr, err)
    println(stderr)
    # fatou-ignore discouraged-function: this is a script, and Pkg's stack would hide its reason
    exit(1)
end
