"What [`fg!`](@ref) gives. `pybridge/_objective/replay.py` makes its evaluations repeatable."
mutable struct Replay{O <: Objective} <: Function
    const obj::O
    const replay::Object
    generator::Union{Nothing, Random.Xoshiro} # Julia's, as the first evaluation found it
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
together update the running statistics once. Make a new closure for new masks.
"""
function fg!(obj::Objective, @nospecialize(batch...); keywords...)
    outer = current_scope()
    return with_temporaries() do
        data = haskey(keywords, :batches) ?
            repeated_batches(obj, batch; keywords...) :
            one_batch(obj, batch, keywords)
        replay = with_pointer(open_engine(obj)) do engine
            Object(call_half(:new_replay, engine, data), outer)
        end
        Replay(obj, replay, nothing)
    end
end

function repeated_batches(
    obj::Objective,
    batch::Tuple;
    batches,
    weights = nothing,
    keywords...,
)
    isempty(batch) ||
        throw(ArgumentError(
            "`fg!` takes one batch, or `batches`. Leave out one or the other.",
        ))
    return many_batches(obj, batches, weights, keywords)
end

(fg::Replay)(F, G, x) = fg(F, G, nothing, x, nothing)

function (fg::Replay)(F, G, Hv, x, v)
    obj = fg.obj
    G === nothing || check_flat(obj, G, "the gradient")
    Hv === nothing || (check_flat(obj, Hv, "the product"); check_flat(obj, v, "the vector"))
    move_to!(obj, x)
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
