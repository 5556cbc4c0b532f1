"""
    Objective(model, loss; dtype = nothing, staged = nothing, distributed = nothing, on_device = false)

A torch `model` as a function of one flat vector. `loss(model, batch...; keywords...)`, written in
Python or in Julia, gives a scalar tensor, or the pair `(tensor, metrics)`.

- `obj(batch...; keywords...)` returns the loss as a `Float64` and fills `obj.gradient`.
  In place of a batch, every call takes `batches` and `weights`, as [`PyBridge.accumulate!`](@ref) does.
- `obj.parameters` and `obj.gradient` are flat handles on the model's trainable weights and their
  `.grad`. A write on either side shows on the other. They belong to no scope.
- `obj.layout` maps each parameter's name to its range in them.
- `obj.named_parameters` and `obj.named_gradients` map the names to those parts, in their shapes.
- `obj.metrics` is a copy of the last call's metrics, or `nothing`.
- `close(obj)` gives the model ordinary weights back and releases the handles.

With a `dtype` such as `Float32` that the model does not have throughout, the vectors are a master
copy, and the model keeps its own types. That is the default for a model of mixed types, and for
one in bfloat16 unless BFloat16s.jl is loaded.

With `on_device = true` the vectors are [`PyBridge.TorchArray`](@ref)s, where the model is. Otherwise,
with CUDA.jl loaded, a CUDA model's `parameters` and `gradient` are `CuVector`s. Any other model on
a device is *staged*: the handles are copies on the host, kept in step with the model. `staged`
overrides that choice.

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
    closed::RefValue{Bool}
    wrap::Any # see `wrapper_like`
end

function Twin(obj::Objective)
    others = ntuple(i -> getfield(obj, i + 1), fieldcount(Objective) - 1)
    return Twin(WeakRef(obj.engine), engine -> Objective(engine, others...))
end

"How a Julia loss receives Python objects: in the same kind of wrapper as `model`."
wrapper_like(@nospecialize(model)) = identity

loss_for_python(@nospecialize(loss)) = TakesObjects(loss, identity)

"A function of either language, as Python is to call it. Python refuses what is neither."
function python_callable(@nospecialize(f), wrap)
    is_julia = with_temporaries(() -> as_object(f) === nothing) &&
        !(f isa Union{Nothing, Number, AbstractArray, AbstractString})
    return is_julia ? TakesObjects(f, wrap) : f
end

function Objective(
    model,
    loss;
    dtype = nothing,
    staged::Union{Nothing, Bool} = nothing,
    distributed = nothing,
    on_device::Bool = false,
)
    wrap = wrapper_like(model)
    callable = python_callable(loss, wrap)
    return with_temporaries() do
        options = (staged, distributed, torch_name(dtype), on_device, knows_bfloat16())
        engine = ask(:new_engine, model, callable, options...)
        try
            new_objective(engine, wrap)
        catch
            ask(:close_engine, engine)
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

objective_around(engine::Object) = Opaque(Twin(new_objective(engine)))

function new_objective(engine::Object, wrap = identity)
    on_device, parts = ask(:engine_parts, engine, knows_bfloat16(); receive = as_argument)
    tensors = ask(:engine_vectors, engine)
    parameters, gradient = map(on_device ? TorchArray : borrow, tensors)
    release!(tensors)
    layout, shapes = Dict{String, UnitRange{Int}}(),
        Tuple{String, Vector{Int}, Vector{Int}}[]
    for (name::String, start::Int, size::Vector{Int}, strides::Vector{Int}) in parts
        layout[name] = (start + 1):(start + prod(size))
        push!(shapes, (name, reverse(size), reverse(strides)))
    end
    leases = map(only ∘ reachable_leases, (parameters, gradient))
    ask(:share_lock, engine, first(leases), CPython.field_address(first(leases), :lock))
    return keep(Objective(
        engine,
        parameters,
        gradient,
        layout,
        leases,
        shapes,
        Dict{Symbol, Any}(),
        Ref(false),
        wrap,
    ))
end

to_python(obj::Objective, ::Outbound) = call(:front_of, open_engine(obj), Opaque(Twin(obj)))

"Call the contract's `name` on the engine of `obj`, which no other task is then in."
function ask_engine(obj::Objective, name::Symbol, @nospecialize(args...); options...)
    return ask(name, open_engine(obj), args...; subject = first(obj.leases), options...)
end

knows_bfloat16() = any(known -> DLPack.name(known) == "bfloat16", keys(DLPack.ELTYPES))

isclosed(obj::Objective) = obj.closed[] || !lease_of(obj.engine).live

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
    ask(:close_engine, obj.engine; subject = first(obj.leases))
    obj.closed[] = true
    foreach(release!, (getfield(obj, :parameters), getfield(obj, :gradient), obj.engine))
    return nothing
end

isreleasable(::Objective) = true
release!(obj::Objective) = close(obj)

@inline function Base.getproperty(obj::Objective, name::Symbol)
    name === :named_parameters && return named_parts(obj, :parameters)
    name === :named_gradients && return named_parts(obj, :gradient)
    name === :metrics && return last_metrics(obj)
    name === :parameters && before_access(first(getfield(obj, :leases)))
    name === :gradient && before_access(last(getfield(obj, :leases)))
    return getfield(obj, name)
end

"A GPU package's array tells of no write, so one is taken to follow each access."
function before_access(lease::Lease)
    catch_up(lease)
    return lease.device === nothing || lease.lock != 0 ? nothing : queue_write(lease)
end

function Base.propertynames(::Objective)
    return (:parameters, :gradient, :layout, :named_parameters, :named_gradients, :metrics)
end

function Base.show(io::IO, obj::Objective{T}) where {T}
    state = isclosed(obj) || is_retired(first(obj.leases)) ?
        "closed" :
        "$(sum(length, values(obj.layout))) parameters"
    return print(io, "Objective{", T, "}(", state, ")")
end
