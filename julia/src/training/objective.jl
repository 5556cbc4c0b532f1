"""
    Objective(model, loss; staged = nothing, distributed = nothing)

A torch `model` as a function of one flat vector. `loss(model, batch...)`, written in Python or in
Julia, gives a scalar tensor.

- `obj(batch...)` returns the loss as a `Float64` and fills `obj.gradient`.
- `obj.parameters` and `obj.gradient` are flat handles that alias the model's trainable weights
  and their gradients. They belong to no scope.
- `obj.layout` maps each parameter's name to its range in them.
- `close(obj)` gives the model ordinary weights back and releases the handles.

With CUDA.jl loaded, a CUDA model's `parameters` and `gradient` are `CuVector`s. Any other model on
a device is *staged*: the handles are host mirrors, copied once each way at each call. `staged`
overrides that choice. See [`PyBridge.sync!`](@ref).

Under torchrun, or if `torch.distributed` is initialised, every rank starts from the first one's
weights, and gets the mean loss and gradient. `distributed` is `false`, `true` or a process group.
"""
struct Objective{T, V <: AbstractVector{T}}
    engine::Object
    parameters::V
    gradient::V
    layout::Dict{String, UnitRange{Int}}
    leases::NTuple{2, Lease}
end

"""
A Julia function that Python calls with its own objects, each passed through `wrap`. A loss must
get its batch that way: handles would carry neither the device nor the graph.
"""
struct TakesObjects
    f::Any
    wrap::Any
end

"How a Julia loss receives Python objects: in the same kind of wrapper as `model`."
wrapper_like(@nospecialize(model)) = identity

function Objective(
    model,
    loss;
    staged::Union{Nothing, Bool} = nothing,
    distributed = nothing,
)
    enter_python()
    callable = loss isa Function ? TakesObjects(loss, wrapper_like(model)) : loss
    return consume(call_half(:new_engine, model, callable, staged, distributed)) do engine
        try
            objective_around(engine)
        catch
            consume(
                method -> CPython.Py_DecRef(call(method, ())),
                attribute(engine, :close),
            )
            rethrow()
        end
    end
end

function objective_around(engine::PyPtr)
    return consume(call_half(:engine_parts, engine)) do parts
        parameters = borrow_from(item(parts, 1), UNSCOPED)
        gradient = borrow_from(item(parts, 2), UNSCOPED)
        layout = Dict{String, UnitRange{Int}}(
            name => (start + 1):stop
            for (name, start, stop) in as_result(item(parts, 3))
        )
        leases = map(only ∘ reachable_leases, (parameters, gradient))
        obj = Objective(
            Object(incref(engine), UNSCOPED),
            parameters,
            gradient,
            layout,
            leases,
        )
        # Python sets this in place: two calls into Julia cost a tenth of a tiny model's step.
        frozen = CPython.field_address(first(leases), :frozen)
        with_temporaries(() -> obj.engine.guard_with(first(leases), frozen))
        obj
    end
end

isclosed(obj::Objective) = !lease_of(obj.engine).live

function open_engine(obj::Objective)
    isclosed(obj) && throw(ReleasedError("this Objective is closed. Make a new one."))
    if !all(lease -> lease.live, obj.leases)
        throw(ReleasedError(
            "this Objective's parameters or gradient were released. " *
                "Close it and make a new one; the model is intact.",
        ))
    end
    return obj.engine
end

function (obj::Objective)(@nospecialize(batch...))
    return with_pointer(open_engine(obj)) do engine
        # A batch is only read, so one with no memory to share may be copied.
        consume(CPython.PyFloat_AsDouble, call(engine, batch; copying = true))
    end
end

"""
    PyBridge.accumulate!(obj::Objective, batches; weights = nothing) -> Float64

Return the mean loss over `batches`, and fill `obj.gradient` with the mean gradient. Each batch is a
tuple of the loss's arguments, and is made and used in a scope of its own. `weights`, such as the
batches' sizes, make the means weighted.
"""
function accumulate!(obj::Objective, batches; weights = nothing)
    state = Ref{Any}(
        (),
    ) # not a `Stateful`, which may make each batch before the last is done
    function next_batch()
        step = iterate(batches, state[]...)
        step === nothing && return nothing
        state[] = (last(step),)
        return first(step)
    end
    shares = weights === nothing ? nothing : Any[Float64(weight) for weight in weights]
    return with_temporaries(
        () -> open_engine(obj).accumulate_from(next_batch, shares),
    )::Float64
end

"""
    PyBridge.hvp!(out, obj::Objective, v, batch...) -> out

Store in `out` the product of the loss's Hessian, at `obj.parameters` and on `batch`, with the flat
vector `v`. It leaves `obj.gradient`, running statistics and Python's generators as they were.
"""
function hvp!(
    out::AbstractVector,
    obj::Objective,
    v::AbstractVector,
    @nospecialize(batch...),
)
    check_flat(obj, out, "the result")
    check_flat(obj, v, "the vector")
    return copy_result!(out, open_engine(obj), :hvp, v, batch...)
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

Bring the model up to date with `obj.parameters` now, as the next call would. A staged model
needs this before it is evaluated or saved between steps.
"""
function sync!(obj::Objective)
    with_temporaries(() -> open_engine(obj).sync())
    return obj
end

function Base.close(obj::Objective)
    isclosed(obj) && return nothing
    with_temporaries(() -> obj.engine.close())
    foreach(release!, (obj.parameters, obj.gradient, obj.engine))
    return nothing
end

release!(obj::Objective) = close(obj)

Base.propertynames(::Objective) = (:parameters, :gradient, :layout)

function Base.show(io::IO, obj::Objective{T}) where {T}
    state = isclosed(obj) ? "closed" : "$(length(obj.parameters)) parameters"
    return print(io, "Objective{", T, "}(", state, ")")
end
