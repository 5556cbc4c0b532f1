"What [`fg!`](@ref) gives. `pybridge/_objective/replay.py` makes its evaluations repeatable."
mutable struct Replay{O <: Objective} <: Function
    const obj::O
    const replay::Object
    generator::Union{Nothing, Random.Xoshiro} # Julia's, as the first evaluation found it
end

"""
    PyBridge.fg!(obj::Objective, batch...) -> closure

The loss on `batch` as a function of a flat vector, in the form that line-search optimisers take.

    closure(F, G, x)          # for NLSolversBase.only_fg!
    closure(F, G, Hv, x, v)   # for NLSolversBase.only_fghvp!

It copies `x` into `obj.parameters`, stores the gradient in `G` and the Hessian's product with `v` in
`Hv`, and returns the loss. Each of `F`, `G` and `Hv` is skipped if it is `nothing`. The vectors may
have another element type than the model.

The same `x` always gives the same loss: each evaluation has the same dropout masks, and all of them
together update the running statistics once. Make a new closure for new masks.
"""
function fg!(obj::Objective, @nospecialize(batch...))
    replay = with_pointer(open_engine(obj)) do engine
        consume(attribute(HALF.embedding, :new_replay)) do new_replay
            Object(call(new_replay, (engine, batch...); copying = true))
        end
    end
    return Replay(obj, replay, nothing)
end

(fg::Replay)(F, G, x) = fg(F, G, nothing, x, nothing)

function (fg::Replay)(F, G, Hv, x, v)
    obj = fg.obj
    open_engine(obj)
    check_flat(obj, x, "the point")
    G === nothing || check_flat(obj, G, "the gradient")
    Hv === nothing || (check_flat(obj, Hv, "the product"); check_flat(obj, v, "the vector"))
    x === obj.parameters || copyto!(obj.parameters, x)
    Hv === nothing || rewound(() -> copy_result!(Hv, fg.replay, :hvp, vec(v)), fg)
    F === nothing && G === nothing && return nothing
    loss = rewound(
        () -> with_temporaries(() -> fg.replay.evaluate(G !== nothing)),
        fg,
    )::Float64
    G === nothing || copyto!(G, obj.gradient)
    return F isa AbstractFloat ? oftype(F, loss) : F === nothing ? nothing : loss
end

"Return `f()`, in which a loss written in Julia draws what it drew the first time."
function rewound(f, fg::Replay)
    generator = Random.default_rng()
    outside = copy(generator)
    fg.generator === nothing && (fg.generator = outside; return f())
    copy!(generator, fg.generator)
    try
        return f()
    finally
        copy!(generator, outside)
    end
end

Base.show(io::IO, fg::Replay) = print(io, "PyBridge.fg!(", fg.obj, ", ...)")
Base.show(io::IO, ::MIME"text/plain", fg::Replay) = show(io, fg)
