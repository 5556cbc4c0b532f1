# What to add to Julia's own errors when code that is typed for an `Array` gets Python's memory.
# A cure is named only if the call has a method for what that cure gives. Only types are looked at,
# since the handles may have been released by the time an error is shown.

"Whether `x` is a handle or a `TorchArray`, or a view or another wrapper of one."
is_on_torch(@nospecialize(x)) = x isa Union{Handle, TorchArray} ||
    x isa AbstractArray && parent(x) !== x && is_on_torch(parent(x))

"A way to copy: how it is written, and the type that it gives for an array."
struct Copying
    code::String
    type_of::Function
end

function as_floats(::Type{F}) where {F}
    type_of(x) = Array{eltype(x) <: Real ? F : eltype(x), ndims(x)}
    return Copying("Array{$F}(x)", type_of)
end

array_type(@nospecialize(x)) = Array{eltype(x), ndims(x)}

"The type of the wrapper `x`, such as an `Adjoint`, if it were made around a copy."
function rewrapped_type(@nospecialize(x))
    x isa Union{Handle, TorchArray} && return array_type(x)
    swap(parameter) = parameter === typeof(parent(x)) ?
        rewrapped_type(parent(x)) :
        parameter
    return with_parameters(swap, typeof(x))
end

const COPYINGS = (
    Copying("Array(x)", array_type),
    Copying("Array(x)` before you wrap it, as in `Array(x)'", rewrapped_type),
    as_floats(Float64),
    as_floats(Float32),
)

"The type of `x` with each such array in it copied. A vector or a dict is taken to be made anew."
function copied_type(how::Copying, @nospecialize(x), depth::Int = 0)
    is_on_torch(x) && return how.type_of(x)
    depth < 4 && x isa Union{Tuple, NamedTuple, Vector, Dict} && holds_any(x) ||
        return Typeof(x)
    items = Any[copied_type(how, item, depth + 1) for item in values(x)]
    x isa Tuple && return Tuple{items...}
    x isa NamedTuple && return NamedTuple{keys(x), Tuple{items...}}
    T = reduce(typejoin, items)
    return x isa Vector ? Vector{T} : Dict{mapreduce(typeof, typejoin, keys(x)), T}
end

function holds_any(@nospecialize(x))
    return !isempty(reachable(is_on_torch, x; inside = iscontainer))
end

"Print the cure, if `fits` the types of `values` once some of them are copied. The fewest are."
function name_the_cure(fits, io::IO, values::Vector{Any}, names::Vector{String})
    found, types = findall(holds_any, values), Any[Typeof(x) for x in values]
    (isempty(found) || fits(types)) && return nothing
    for how in COPYINGS
        with_copies(some) = Any[
            i in some ? copied_type(how, values[i]) : types[i]
            for i in eachindex(values)
        ]
        choices = [found, (setdiff(found, i) for i in found)..., ([i] for i in found)...]
        choice = findfirst(fits ∘ with_copies, choices)
        choice === nothing && continue
        needed = foldl(choices[choice]; init = choices[choice]) do some, i
            fits(with_copies(setdiff(some, i))) ? setdiff(some, i) : some
        end
        return print_cure(io, how, values[needed], names[needed])
    end
    return nothing
end

function print_cure(io::IO, how::Copying, values::Vector{Any}, names::Vector{String})
    places = map((x, name) -> is_on_torch(x) ? name : "each array in $name", values, names)
    is_rebuilt = any(x -> x isa Union{Vector, Dict}, values)
    return print(
        io,
        "\nPyBridge: Python's memory is not an `Array`, and this code is typed for one. For ",
        join(places, ", ", " and "),
        ", pass the copy `$(how.code)`",
        is_rebuilt ? ", in a new container, as a comprehension makes. " : ". ",
        "Writes to a copy do not reach the tensor until you `copyto!(x, copy)`. If the code is ",
        "yours, type it for `AbstractArray` instead, which needs no copy.",
    )
end

# The error of a call with keywords may have those and the function before the arguments.
function hint_at_copies(io::IO, err::MethodError, _types, keywords)
    err.args isa Tuple || return nothing
    f, args = err.f === kwcall ? (err.args[2], err.args[3:end]) : (err.f, err.args)
    named = Tuple(Symbol(first(keyword)) for keyword in keywords)
    names = String["argument $i" for i in eachindex(args)]
    return name_the_cure(io, Any[args...], names) do types
        isempty(named) ?
            hasmethod(f, Tuple{types...}) :
            hasmethod(f, Tuple{types...}, named)
    end
end

"For a typed keyword, and for an assertion such as `x::Matrix`."
function hint_at_copy(io::IO, err::TypeError)
    err.expected isa Type || return nothing
    name = err.func === Symbol("keyword argument") ?
        "the keyword $(err.context)" :
        "this value"
    return name_the_cure(types -> only(types) <: err.expected, io, Any[err.got], [name])
end
