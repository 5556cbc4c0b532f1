# What can be computed from an Objective. The work is `pybridge/_objective/engine.py`'s.

function (obj::Objective)(@nospecialize(batch...); keywords...)
    loss = isempty(keywords) && is_flat(batch) ?
        differentiate_flat(obj, batch) :
        ask_about(obj, :differentiate, data_of(batch, keywords))::Float64
    # The call ends with both vectors up to date, so the update that follows need not look again.
    foreach(lease -> lease.seen = PYTHON_RUNS[], obj.leases)
    return loss
end

# Converting a `Data` costs a fifth of a tiny model's step, so a batch with no containers in it
# crosses as the call's own arguments.
function differentiate_flat(obj::Objective, batch::Tuple)
    args, how = (open_engine(obj), batch...), Outbound(true, true, nothing, 0, nothing)
    return cross(; subject = first(obj.leases)) do
        consume(as_result, call(python(:differentiate_flat), args, (), how))
    end::Float64
end

"What an engine computes on. It crosses as one of the classes in `pybridge/_objective/batches.py`."
struct Data
    class::Symbol
    args::Tuple
end

to_python(data::Data, how::Outbound) = call(python(data.class), data.args, (), how)

named(keywords) = InBatch(Dict{String, Any}(
    String(name) => value
    for (name, value) in keywords
))

"Every call takes one batch, or `batches` and `weights`. Other keywords are the loss's."
function data_of(batch::Tuple, keywords)
    haskey(keywords, :batches) || return Data(:Batch, (InBatch(batch), named(keywords)))
    isempty(batch) && return many_batches(; keywords...)
    throw(ArgumentError("this takes one batch, or `batches`. Leave out one or the other."))
end

"Going through batches may leave a Python iterator behind."
function ask_about(obj::Objective, name::Symbol, data::Data)
    return with_temporaries(() -> ask_engine(obj, name, data))
end

function many_batches(; batches, weights = nothing, keywords...)
    function start()
        # Not a `Stateful`, which may make each batch before the last is done.
        state = Ref{Any}(())
        return function next_batch()
            step = iterate(batches, state[]...)
            step === nothing && return nothing
            # Each call from Python is a scope, which Python's own iterator must outlast.
            state[] = (draws_from_python(batches) ? keep(last(step)) : last(step),)
            return (InBatch(first(step)),)
        end
    end
    shares = weights === nothing ? nothing : Any[Float64(weight) for weight in weights]
    return Data(:new_batches, (start, shares, named(keywords)))
end

"""
    PyBridge.evaluate(obj::Objective, batch...; keywords...) -> Float64

The loss on `batch` in eval mode, with the weights frozen. It sets `obj.metrics`, and
leaves `obj.gradient`, the buffers and each module's mode as they were.
"""
function evaluate(obj::Objective, @nospecialize(batch...); keywords...)
    return ask_about(obj, :evaluate, data_of(batch, keywords))::Float64
end

"""
    PyBridge.accumulate!(obj::Objective, batches; weights = nothing, keywords...) -> Float64

Return the mean loss over `batches`, and fill `obj.gradient` with the mean gradient. Each batch is a
tuple of the loss's arguments or a `Dict` of its keywords, and is made and used in a scope of its
own. `weights`, such as the batches' sizes, make the means weighted.
"""
function accumulate!(obj::Objective, batches; weights = nothing, keywords...)
    return obj(; batches, weights, keywords...)
end

"""
    PyBridge.value_and_gradient(obj::Objective, x, batch...; keywords...) -> (loss, gradient)

Copy the flat vector `x` into `obj.parameters`, and return the loss on `batch` there with a copy of
its gradient, in the element type of `x`. The model stays at `x`.
"""
function value_and_gradient(
    obj::Objective,
    x::AbstractVector,
    @nospecialize(batch...);
    keywords...,
)
    move_to!(obj, x)
    loss = obj(batch...; keywords...)
    return loss, copyto!(similar(x, float(eltype(x))), obj.gradient)
end

function move_to!(obj::Objective, x::AbstractArray)
    open_engine(obj)
    check_flat(obj, x, "the point")
    cross(Returns(nothing); subject = first(obj.leases)) # the turn, before the write
    x === obj.parameters || copyto!(obj.parameters, x)
    return nothing
end

"""
    PyBridge.hvp!(out, obj::Objective, v, batch...; keywords...) -> out

Store in `out` the product of the loss's Hessian, at `obj.parameters` and on `batch`, with the flat
vector `v`. It leaves `obj.gradient`, running statistics and random generators as they were. For many
products at one point, [`PyBridge.hessian`](@ref) is faster.
"""
function hvp!(
    out::AbstractVector,
    obj::Objective,
    v::AbstractVector,
    @nospecialize(batch...);
    keywords...,
)
    check_flat(obj, out, "the result")
    check_flat(obj, v, "the vector")
    data = data_of(batch, keywords)
    return with_temporaries() do
        copyto!(out, as_array(ask_engine(obj, :hvp, v, data), is_on_device(obj)))
    end
end

is_on_device(obj::Objective) = getfield(obj, :parameters) isa TorchArray

"A tensor that an engine has computed, as an array of the kind of its `parameters`."
as_array(tensor::Object, on_device::Bool) = on_device ? TorchArray(tensor) : borrow(tensor)

saved_generator() = Opaque(copy(Random.default_rng()))
restore_generator(saved::Random.Xoshiro) = (copy!(Random.default_rng(), saved); nothing)

function check_flat(obj::Objective, vector::AbstractArray, what::String)
    length(vector) == length(obj.parameters) && return nothing
    throw(DimensionMismatch(
        "$what has $(length(vector)) elements, and the Objective has " *
            "$(length(obj.parameters)). Make it with `similar(obj.parameters)` or `copy`.",
    ))
end

"""
    PyBridge.sync!(obj::Objective) -> obj

Give the model what was written to `obj.parameters` through a pointer that was kept. Every other write
reaches the model on its own, before Python next runs.
"""
sync!(obj::Objective) = (ask_engine(obj, :sync); obj)

function last_metrics(obj::Objective)
    scope = open_scope()
    try
        metrics = ask_engine(obj, :metrics; receive = as_argument)
        return leaving(scope, owned(metrics, IdDict()))
    finally
        close_scope(scope)
    end
end

owned(@nospecialize(x), _) = x
owned(h::Handle, _) = Array(h)
owned(items::Union{Tuple, NamedTuple}, seen) = map(x -> owned(x, seen), items)
owned(items::Vector{Any}, seen) = get!(() -> map(x -> owned(x, seen), items), seen, items)

function owned(dict::Dict, seen)
    fresh() = Dict{Any, Any}(key => owned(x, seen) for (key, x) in dict)
    return get!(fresh, seen, dict)
end
