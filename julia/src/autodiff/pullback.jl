# Julia's side of `pybridge.differentiable`.

"""
Each loaded AD, by name, as a function `(f, args, keywords)` that gives `nothing` if it cannot help, or
else the value and a pullback. That gives what a user's pullback does.
"""
const AUTODIFFS = Dict{Symbol, Function}()

own_copy(x::Handle) = Array(x)
own_copy(x::DenseArray) = x isa Array ? x : copy(x) # on a device
own_copy(x) = x

function automatic_pullback(f, args::Tuple, keywords::NamedTuple)
    # Copies, because the pullback outlives the call that lent the arguments.
    copies = map_leaves(own_copy, (args, keywords))
    for name in (:Zygote, :ChainRulesCore)
        found = haskey(AUTODIFFS, name) ? AUTODIFFS[name](f, copies...) : nothing
        found === nothing && continue
        y, back = found
        return y, (dy, unused...; named...) -> back(dy)
    end
    throw(ArgumentError(
        "$(describe(f)) has no pullback. Pass one to `differentiable`, or load an AD: " *
            "`pybridge.seval(\"using Zygote\")`.",
    ))
end

"""
The function `(recording, watch, args, keywords) -> (outline, arrays, backward)` that torch's forward
pass calls. The outline is the result with each array's position in its place. `watch` is `nothing`, or an
`OutsideTensors` of `pybridge/_autograd/outside.py`, which is started only now so that it does not slow
the borrowing of the arguments.
"""
function forward_for_torch(@nospecialize(given), @nospecialize(given_pullback))
    f, pullback = julia_value(given, "f"), julia_value(given_pullback, "the pullback")
    return function (recording::Bool, watch, args::Tuple, named::Dict)
        keywords = as_keywords(named)
        watch === nothing ||
            ask(:start_watch, watch, kept_tensors(f, args, named); quiet = true)
        y, back = recording && pullback === nothing ?
            automatic_pullback(f, args, keywords) :
            (f(args...; keywords...), pullback)
        arrays, scalars = Any[], Bool[]
        outline = map_leaves(y) do leaf
            leaf === nothing && return nothing
            push!(scalars, leaf isa Number)
            length(push!(arrays, as_output(leaf))) - 1
        end
        return outline,
            arrays,
            recording ? backward_for_torch(back, outline, scalars) : nothing
    end
end

"The tensors with a graph that `roots` have handles on. This call's own arguments come detached."
function kept_tensors(@nospecialize(roots...))
    LEDGER.with_origin == 0 && return ()
    handles = reachable(x -> x isa Handle, roots)
    return Any[InBatch(h) for h in handles if h.lease.live && has_origin(h.lease)]
end

function as_output(@nospecialize(y))
    y isa Union{Number, AbstractArray} && is_tensor_eltype(eltype(y)) ||
        throw(ArgumentError(
            "a differentiable function returned a $(typeof(y)). Return numeric arrays, " *
                "numbers and `nothing`, alone or in tuples, vectors and dicts.",
        ))
    return y isa Number ? fill(y) : y
end

"""
The function `(seeds, wanted, args, keywords) -> [(position, gradient)]`. `wanted` is like
`(args, keywords)`, with a tensor's position where it needs a gradient, and `nothing` for any other part.
"""
function backward_for_torch(pullback, @nospecialize(outline), scalars::Vector{Bool})
    return function (seeds::Vector, wanted::Tuple, args::Tuple, named::Dict)
        seed(i) = i === nothing ? nothing : scalars[i + 1] ? seeds[i + 1][] : seeds[i + 1]
        gradients = pullback(map_leaves(seed, outline), args...; as_keywords(named)...)
        of_keywords = check_gradients(gradients, length(args), wanted[2])
        found = Any[]
        for (i, part) in enumerate(something(wanted[1], ()))
            gather!(found, part, gradients[i], args[i], "argument $i")
        end
        for (name, part) in something(wanted[2], ())
            gradient = part_for(of_keywords, Symbol(name))
            gather!(found, part, gradient, named[name], "keyword $name")
        end
        return found
    end
end

"The keywords' gradients, if what a pullback returned has them."
function check_gradients(@nospecialize(gradients), count::Int, wanted::Union{Nothing, Dict})
    has_keywords = gradients isa Tuple &&
        length(gradients) == count + 1 &&
        last(gradients) isa NamedTuple
    if !(has_keywords || gradients isa Tuple && length(gradients) == count)
        throw(ArgumentError(
            "the pullback returned a $(typeof(gradients)). It must return a tuple of " *
                "$count, one gradient for each argument: for one, write `(dx,)`.",
        ))
    end
    given = has_keywords ? last(gradients) : (;)
    for (name, part) in something(wanted, ())
        part === nothing ||
            haskey(given, Symbol(name)) ||
            throw(ArgumentError(
                "the keyword $name needs a gradient, and the pullback gave it none. End the " *
                    "pullback's tuple with `(; $name = gradient)`, or detach the tensor.",
            ))
    end
    return given
end

function gather!(found, @nospecialize(wanted), @nospecialize(gradient), arg, what::String)
    (wanted === nothing || gradient === nothing) && return nothing
    wanted isa Int && return push!(found, (wanted, as_gradient(gradient, arg, what)))
    if !has_form_of(gradient, arg)
        throw(ArgumentError(
            "the pullback gave $(describe(gradient)) for $what, which is a $(summary(arg)). " *
                "Give a container with the same length or keys.",
        ))
    end
    for (key, part) in pairs(wanted)
        gather!(found, part, part_for(gradient, key), arg[key], "$what[$(repr(key))]")
    end
    return nothing
end

function has_form_of(@nospecialize(gradient), @nospecialize(arg))
    is_nest(gradient) || return false
    gradient isa Union{Tuple, Vector} &&
        return arg isa Union{Tuple, Vector} && length(gradient) == length(arg)
    return arg isa Union{NamedTuple, Dict} && all(in(keys(arg)), keys(gradient))
end

function as_gradient(@nospecialize(gradient), arg::AbstractArray, what::String)
    array = as_output(gradient)
    size(array) == size(arg) && return array
    throw(DimensionMismatch(
        "the pullback gave a gradient of size $(size(array)) for $what, " *
            "which has size $(size(arg)) in Julia. Give it the argument's size.",
    ))
end
