# Finding the leases that a value holds, for `keep`, `release!` and a scope's result.

const Buffer = @static VERSION >= v"1.11" ? Union{Array, Memory} : Array

"Values that hold no lease, or from which the whole program could be reached."
const Boundless = Union{
    Number,
    String,
    Symbol,
    Module,
    Type,
    Method,
    MethodInstance,
    CodeInstance,
    TypeName,
    Scope,
    Chain,
    Loan,
}

iscontainer(@nospecialize(value)) = value isa Union{Tuple, NamedTuple, Pair, Buffer, Dict}

reachable_leases(@nospecialize(root)) = reachable(value -> value isa Lease, root)

"The `wanted` values in `root`: in its elements and fields, so in views, dicts and closures too."
function reachable(
    wanted,
    @nospecialize(root);
    inside = Returns(true),
    skips = x -> x isa Union{Boundless, Task},
)
    found = Any[]
    (isbits(root) || skips(root)) && return found
    seen = Dict{UInt, Any}() # which also keeps each address in use
    pending = Any[root]
    while !isempty(pending)
        value = pop!(pending)
        (isbits(value) || skips(value)) && continue
        haskey(seen, Runtime.address_of(value)) && continue
        seen[Runtime.address_of(value)] = value
        if wanted(value)
            push!(found, value)
        elseif value isa Lease || !inside(value)
            # a lease's links lead to every other
            continue
        elseif value isa Buffer
            isbitstype(eltype(value)) || push_elements!(pending, value)
        else
            for i in 1:nfields(value)
                isdefined(value, i) && push!(pending, getfield(value, i))
            end
        end
    end
    return found
end

function push_elements!(pending::Vector{Any}, buffer::Buffer)
    for i in eachindex(buffer)
        isassigned(buffer, i) && push!(pending, buffer[i])
    end
    return nothing
end
