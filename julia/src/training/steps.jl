# What can be computed from an Objective. The work is `pybridge/_objective/engine.py`'s.

function (obj::Objective)(@nospecialize(batch...); keywords...)
    return with_pointer(open_engine(obj)) do engine
        consume(CPython.PyFloat_AsDouble, call(engine, batch, keywords; batch = true))
    end
end

"Call a function of `pybridge._embedding` that describes what `obj` is to compute on."
function new_data(obj::Objective, name::Symbol, args::Tuple, @nospecialize(keywords))
    return with_pointer(open_engine(obj)) do _
        consume(attribute(HALF.embedding, name)) do f
            Object(call(f, args, keywords; batch = true))
        end
    end
end

one_batch(obj::Objective, batch::Tuple, keywords) = new_data(
    obj,
    :new_batch,
    batch,
    keywords,
)

function many_batches(obj::Objective, batches, weights, keywords)
    function start()
        # Not a `Stateful`, which may make each batch before the last is done.
        state = Ref{Any}(())
        return function next_batch()
            step = iterate(batches, state[]...)
            step === nothing && return nothing
            state[] = (last(step),)
            return (InBatch(first(step)),)
        end
    end
    shares = weights === nothing ? nothing : Any[Float64(weight) for weight in weights]
    return new_data(obj, :julia_batches, (start, shares), keywords)
end

"""
    PyBridge.evaluate(obj::Objective, batch...; keywords...) -> Float64

The loss on `batch` in eval mode, with the newest weights and no graph. It sets `obj.metrics`, and
leaves `obj.gradient`, the buffers and each module's mode as they were.
"""
function evaluate(obj::Objective, @nospecialize(batch...); keywords...)
    return with_temporaries(
        () -> open_engine(obj).evaluate(one_batch(obj, batch, keywords)),
    )::Float64
end

"""
    PyBridge.accumulate!(obj::Objective, batches; weights = nothing, keywords...) -> Float64

Return the mean loss over `batches`, and fill `obj.gradient` with the mean gradient. Each batch is a
tuple of the loss's arguments or a `Dict` of its keywords, and is made and used in a scope of its
own. `weights`, such as the batches' sizes, make the means weighted.
"""
function accumulate!(obj::Objective, batches; weights = nothing, keywords...)
    return with_temporaries(
        () -> open_engine(obj).differentiate(many_batches(obj, batches, weights, keywords)),
    )::Float64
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
    x === obj.parameters && return nothing
    announce_write(first(obj.leases))
    copyto!(obj.parameters, x)
    return nothing
end

"""
    PyBridge.hvp!(out, obj::Objective, v, batch...; keywords...) -> out

Store in `out` the product of the loss's Hessian, at `obj.parameters` and on `batch`, with the flat
vector `v`. It leaves `obj.gradient`, running statistics and Python's generators as they were.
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
    return with_temporaries(
        () -> copy_result!(out, open_engine(obj), :hvp, v, one_batch(obj, batch, keywords)),
    )
end

function check_flat(obj::Objective, vector::AbstractArray, what::String)
    length(vector) == length(obj.parameters) && return nothing
    throw(DimensionMismatch(
        "$what has $(length(vector)) elements, and the Objective has " *
            "$(length(obj.parameters)). Make it with `similar(obj.parameters)` or `copy`.",
    ))
end

"Call a method, with copies of the arrays that cannot be shared, and copy its tensor to `out`."
function copy_result!(
    out::AbstractArray,
    object::Object,
    name::Symbol,
    @nospecialize(args...),
)
    return with_temporaries() do
        result = with_pointer(object) do ptr
            consume(
                method -> Object(call(method, args; copying = true)),
                attribute(ptr, name),
            )
        end
        copyto!(out, borrow(result))
    end
end

"""
    PyBridge.sync!(obj::Objective) -> obj

Bring the model up to date with `obj.parameters` now, as the next call would. If they are staged or a
master copy, the model needs this before it is used directly or saved.
"""
function sync!(obj::Objective)
    with_temporaries(() -> open_engine(obj).sync())
    return obj
end

function last_metrics(obj::Objective)
    outer = current_scope()
    return with_temporaries() do
        metrics = with_pointer(open_engine(obj)) do engine
            owned(consume(as_argument, call_half(:metrics_for_julia, engine)))
        end
        foreach(lease -> move!(lease, outer), reachable_leases(metrics))
        metrics
    end
end

owned(@nospecialize(x)) = x
owned(h::Handle) = Array(h)
owned(items::Union{Tuple, NamedTuple, Vector{Any}}) = map(owned, items)
owned(dict::Dict) = Dict{Any, Any}(key => owned(value) for (key, value) in dict)
