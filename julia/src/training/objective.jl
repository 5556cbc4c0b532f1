"""
    Objective(model, loss; dtype = nothing, staged = nothing, distributed = nothing)

A torch `model` as a function of one flat vector. `loss(model, batch...; keywords...)`, written in
Python or in Julia, gives a scalar tensor, or the pair `(tensor, metrics)`.

- `obj(batch...; keywords...)` returns the loss as a `Float64` and fills `obj.gradient`.
- `obj.parameters` and `obj.gradient` are flat handles that alias the model's trainable weights
  and their gradients. They belong to no scope.
- `obj.layout` maps each parameter's name to its range in them.
- `obj.named_parameters` and `obj.named_gradients` map the names to those parts, in their shapes.
- `obj.metrics` is a copy of the last call's metrics, or `nothing`.
- `close(obj)` gives the model ordinary weights back and releases the handles.

With a `dtype` such as `Float32` that the model does not have throughout, the vectors are a master
copy, and the model keeps its own types. That is the default for a model of mixed types, and for
one in bfloat16 unless BFloat16s.jl is loaded.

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
    shapes::Vector{Tuple{String, Vector{Int}, Vector{Int}}} # name, size, strides
    named::Dict{Symbol, Any}                                # made on first use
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

loss_for_python(@nospecialize(loss)) = TakesObjects(loss, identity)

function is_python_object(@nospecialize(x))
    reference = new_reference(x)
    CPython.Py_DecRef(reference)
    return reference != NULL
end

function Objective(
    model,
    loss;
    dtype = nothing,
    staged::Union{Nothing, Bool} = nothing,
    distributed = nothing,
)
    enter_python()
    is_julia = !is_python_object(loss) &&
        !(loss isa Union{Nothing, Number, AbstractArray, AbstractString})
    callable = is_julia ? TakesObjects(loss, wrapper_like(model)) : loss
    options = (staged, distributed, torch_name(dtype), knows_bfloat16())
    return consume(call_half(:engine_for_julia, model, callable, options...)) do engine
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

torch_name(@nospecialize(dtype)) = dtype

function torch_name(T::Type)
    dtype = DLPack.dtype_of(T)
    dtype === nothing &&
        throw(ArgumentError(
            "torch has no type for $T. Pass `dtype = Float32` or `Float64`.",
        ))
    return DLPack.name(dtype)
end

function objective_around(engine::PyPtr)
    return consume(call_half(:engine_parts, engine, knows_bfloat16())) do parts
        parameters = borrow_from(item(parts, 1), UNSCOPED)
        gradient = borrow_from(item(parts, 2), UNSCOPED)
        layout = Dict{String, UnitRange{Int}}()
        shapes = Tuple{String, Vector{Int}, Vector{Int}}[]
        map_items(item(parts, 3)) do part
            name, start = as_string(item(part, 1)), as_int(item(part, 2))::Int
            size, strides = (
                reverse!(Vector{Int}(map_items(as_int, item(part, i))))
                for i in 3:4
            )
            layout[name] = (start + 1):(start + prod(size))
            push!(shapes, (name, size, strides))
        end
        leases = map(only ∘ reachable_leases, (parameters, gradient))
        CPython.Py_DecRef(call_half(
            :share_guard,
            engine,
            first(leases),
            guard_flags(first(leases)),
        ))
        held = Object(incref(engine), UNSCOPED)
        Objective(held, parameters, gradient, layout, leases, shapes, Dict{Symbol, Any}())
    end
end

knows_bfloat16() = any(known -> DLPack.name(known) == "bfloat16", keys(DLPack.ELTYPES))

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

function Base.close(obj::Objective)
    isclosed(obj) && return nothing
    with_temporaries(() -> obj.engine.close())
    foreach(release!, (obj.parameters, obj.gradient, obj.engine))
    return nothing
end

release!(obj::Objective) = close(obj)

@inline function Base.getproperty(obj::Objective, name::Symbol)
    name === :named_parameters && return named_parts(obj, :parameters)
    name === :named_gradients && return named_parts(obj, :gradient)
    name === :metrics && return last_metrics(obj)
    return getfield(obj, name)
end

function Base.propertynames(::Objective)
    return (:parameters, :gradient, :layout, :named_parameters, :named_gradients, :metrics)
end

function Base.show(io::IO, obj::Objective{T}) where {T}
    state = isclosed(obj) || first(obj.leases).retired ?
        "closed" :
        "$(length(obj.parameters)) parameters"
    return print(io, "Objective{", T, "}(", state, ")")
end
