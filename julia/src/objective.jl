"""
    Objective(model, loss; staged = nothing)

A torch `model` as a function of one flat vector. `loss(model, batch...)`, written in Python or in
Julia, gives a scalar tensor.

- `obj(batch...)` returns the loss as a `Float64` and fills `obj.gradient`.
- `obj.parameters` and `obj.gradient` are flat handles that alias the model's trainable weights
  and their gradients. They belong to no scope.
- `obj.layout` maps each parameter's name to its range in them.
- `close(obj)` gives the model ordinary weights back and releases the handles.

A model on a device is *staged*: the handles are host mirrors, copied once each way at each call.
`staged = true` asks for that on the CPU too. See [`PyBridge.sync!`](@ref).
"""
struct Objective{T}
    engine::Object
    parameters::TensorHandle{T, 1}
    gradient::TensorHandle{T, 1}
    layout::Dict{String, UnitRange{Int}}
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

function Objective(model, loss; staged::Union{Nothing, Bool} = nothing)
    enter_python()
    callable = loss isa Function ? TakesObjects(loss, wrapper_like(model)) : loss
    return consume(call_half(:new_engine, model, callable, staged)) do engine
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
        Objective(Object(incref(engine), UNSCOPED), parameters, gradient, layout)
    end
end

isclosed(obj::Objective) = !lease_of(obj.engine).live

function open_engine(obj::Objective)
    isclosed(obj) && throw(ReleasedError("this Objective is closed. Make a new one."))
    if !(obj.parameters.lease.live && obj.gradient.lease.live)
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
