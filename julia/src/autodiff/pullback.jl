# Julia's side of `pybridge.differentiable`.

"""
Each loaded AD, by name, as a function `(f, args...)` that gives `nothing` if it cannot help, or else
the value and a pullback. That gives a tuple, with `nothing` for an argument with no gradient.
"""
const AUTODIFFS = Dict{Symbol, Function}()

function automatic_pullback(f, args::Tuple)
    # Copies, because the pullback outlives the call that lent the arguments.
    copies = map(arg -> arg isa Handle ? Array(arg) : arg, args)
    for name in (:Zygote, :ChainRulesCore)
        found = haskey(AUTODIFFS, name) ? AUTODIFFS[name](f, copies...) : nothing
        found === nothing && continue
        y, back = found
        return y, (dy, _...) -> back(dy)
    end
    throw(ArgumentError(
        "$(describe(f)) has no pullback. Pass one to `differentiable`, or load an AD: " *
            "`pybridge.seval(\"using Zygote\")`.",
    ))
end

"The function `(recording, args...) -> (result, backward)` that torch's forward pass calls."
function forward_for_torch(@nospecialize(given), @nospecialize(given_pullback))
    f, pullback = julia_value(given, "f"), julia_value(given_pullback, "the pullback")
    return function (recording::Bool, args...)
        y, back = recording && pullback === nothing ?
            automatic_pullback(f, args) :
            (f(args...), pullback)
        results = y isa Tuple ? y : (y,)
        tensors = map(as_output, results)
        backward = backward_for_torch(back, y isa Tuple, map(y -> y isa Number, results))
        return y isa Tuple ? tensors : only(tensors), recording ? backward : nothing
    end
end

function as_output(@nospecialize(y))
    y isa Union{Number, AbstractArray} && is_tensor_eltype(eltype(y)) ||
        throw(ArgumentError(
            "a differentiable function returned a $(typeof(y)). " *
                "Return a numeric array, a number, or a tuple of those.",
        ))
    return y isa Number ? fill(y) : y
end

function backward_for_torch(pullback, several::Bool, scalars::Tuple)
    return function (seeds::Tuple, wanted::Tuple, args...)
        dy = map((seed, scalar) -> scalar ? seed[] : seed, seeds, scalars)
        gradients = pullback(several ? dy : only(dy), args...)
        if !(gradients isa Tuple && length(gradients) == length(args))
            throw(ArgumentError(
                "the pullback returned a $(typeof(gradients)). It must return a tuple of " *
                    "$(length(args)), one gradient for each argument: for one, write `(dx,)`.",
            ))
        end
        return ntuple(
            i -> wanted[i] ? as_gradient(gradients[i], args[i], i) : nothing,
            length(args),
        )
    end
end

function as_gradient(@nospecialize(gradient), arg::AbstractArray, position::Int)
    gradient === nothing && return nothing
    array = as_output(gradient)
    size(array) == size(arg) && return array
    throw(DimensionMismatch(
        "the pullback gave a gradient of size $(size(array)) for argument $position, " *
            "which has size $(size(arg)) in Julia. Give it the argument's size.",
    ))
end
