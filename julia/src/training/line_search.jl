"What [`fg!`](@ref) gives. `pybridge/_objective/replay.py` makes its evaluations repeatable."
mutable struct Replay <: Function
    const obj::Objective # as a type parameter, Adapt.jl would take this for a closure and rebuild it
    const replay::Object
end

"""
    PyBridge.fg!(obj::Objective, batch...; keywords...) -> closure
    PyBridge.fg!(obj::Objective; batches, weights = nothing, keywords...) -> closure

The loss on `batch` as a function of a flat vector, in the form that line-search optimisers take. With
`batches`, it is their mean, as for [`accumulate!`](@ref), and each evaluation goes through them all.

    closure(F, G, x)          # for NLSolversBase.only_fg!
    closure(F, G, Hv, x, v)   # for NLSolversBase.only_fghvp!

It copies `x` into `obj.parameters`, stores the gradient in `G` and the Hessian's product with `v` in
`Hv`, and returns the loss. Each of `F`, `G` and `Hv` is skipped if it is `nothing`. The vectors may
have another element type than the model.

The same `x` always gives the same loss: each evaluation has the same dropout masks, and all of them
together update the running statistics once. Make a new closure for new masks. A loss that still
varies, as one over a loader that shuffles by a generator of its own does, is an error.
"""
function fg!(obj::Objective, @nospecialize(batch...); keywords...)
    return Replay(obj, ask_engine(obj, :Replay, data_of(batch, keywords)))
end

(fg::Replay)(F, G, x) = fg(F, G, nothing, x, nothing)

(fg::Replay)(F, G, Hv, x, v) = replayed(fg, fg.obj, F, G, Hv, x, v)

function replayed(fg::Replay, obj::Objective, F, G, Hv, x, v)
    G === nothing || check_flat(obj, G, "the gradient")
    Hv === nothing || (check_flat(obj, Hv, "the product"); check_flat(obj, v, "the vector"))
    move_to!(obj, x)
    replay(name, argument) = ask(name, fg.replay, argument; subject = first(obj.leases))
    Hv === nothing ||
        with_temporaries() do
            copyto!(Hv, as_array(replay(:replay_hvp, vec(v)), is_on_device(obj)))
        end
    F === nothing && G === nothing && return nothing
    loss = with_temporaries(() -> replay(:replay_evaluate, G !== nothing))::Float64
    G === nothing || copyto!(G, obj.gradient)
    return F isa AbstractFloat ? oftype(F, loss) : F === nothing ? nothing : loss
end

Base.show(io::IO, fg::Replay) = print(io, "PyBridge.fg!(", fg.obj, ", ...)")
Base.show(io::IO, ::MIME"text/plain", fg::Replay) = show(io, fg)
