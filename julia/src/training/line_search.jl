"What [`fg!`](@ref) gives. `pybridge/_objective/replay.py` makes its evaluations repeatable."
mutable struct Replay <: Function
    const obj::Objective # as a type parameter, Adapt.jl would take this for a closure and rebuild it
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
    data = haskey(keywords, :batches) ?
        repeated_batches(batch; keywords...) :
        one_batch(batch, keywords)
    return Replay(obj, ask_engine(obj, :Replay, data), nothing)
end

function repeated_batches(batch::Tuple; batches, weights = nothing, keywords...)
    isempty(batch) && return many_batches(batches, weights, keywords)
    throw(ArgumentError("`fg!` takes one batch, or `batches`. Leave out one or the other."))
end

(fg::Replay)(F, G, x) = fg(F, G, nothing, x, nothing)

(fg::Replay)(F, G, Hv, x, v) = replayed(fg, fg.obj, F, G, Hv, x, v)

function replayed(fg::Replay, obj::Objective, F, G, Hv, x, v)
    G === nothing || check_flat(obj, G, "the gradient")
    Hv === nothing || (check_flat(obj, Hv, "the product"); check_flat(obj, v, "the vector"))
    move_to!(obj, x)
    Hv === nothing ||
        with_temporaries(() -> copyto!(Hv, borrow(rewound(fg, :replay_hvp, vec(v)))))
    F === nothing && G === nothing && return nothing
    loss = with_temporaries(() -> rewound(fg, :replay_evaluate, G !== nothing))::Float64
    G === nothing || copyto!(G, obj.gradient)
    return F isa AbstractFloat ? oftype(F, loss) : F === nothing ? nothing : loss
end

"Ask for `name`, while a loss written in Julia draws what it drew the first time."
function rewound(fg::Replay, name::Symbol, argument)
    f() = ask(name, fg.replay, argument; subject = first(fg.obj.leases))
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
