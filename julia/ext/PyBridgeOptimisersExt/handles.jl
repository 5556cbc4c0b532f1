# `Optimisers.setup` and `update!` on borrowed memory.

const Part{T} = SubArray{T, <:Any, <:PyBridge.Handle}
const Borrowed{T} = Union{
    PyBridge.Handle{T},
    TorchArray{T},
    Part{T},
    PyBridge.ReshapedArray{T, <:Any, <:Union{PyBridge.Handle, Part}},
}

# Or `update!` would return the new weights in a copy, which the model never sees.
Optimisers.maywrite(::Borrowed) = true
Optimisers.maywrite(::Union{PyBridge.PackedHandle, TorchArray}) = true
Optimisers.maywrite(h::PyBridge.StridedHandle) = h.writable

"""
A rule that keeps its state in Float32 and computes in it, for weights of half that width. In
bfloat16 0.999 is 1, and in Float16 a squared gradient is often 0; either way Adam divides by zero.
A serialized optimiser's state holds this type's name and field.
"""
struct InFloat32{R <: AbstractRule} <: AbstractRule
    rule::R
end

"An array read as Float32, with no copy."
struct Widened{N, A <: AbstractArray{<:Any, N}} <: AbstractArray{Float32, N}
    parent::A
end

Base.size(x::Widened) = size(x.parent)
Base.IndexStyle(::Type{Widened{N, A}}) where {N, A} = IndexStyle(A)
Base.@propagate_inbounds Base.getindex(x::Widened, i::Int...) = Float32(x.parent[i...])
Base.@propagate_inbounds Base.setindex!(x::Widened, value, i::Int...) = (
    x.parent[i...] = value
)

widened(x::AbstractArray) = Widened(x)
widened(x::TorchArray) = TorchArray{Float32, ndims(x)}(x.ref, x.offset, x.size, x.strides)
widened(x) = x

Optimisers.init(wide::InFloat32, x::AbstractArray) = Optimisers.init(wide.rule, widened(x))

function Optimisers.apply!(wide::InFloat32, state, x, dx)
    return Optimisers.apply!(wide.rule, state, widened(x), widened(dx))
end

Optimisers.adjust(wide::InFloat32, eta::Real) = InFloat32(Optimisers.adjust(wide.rule, eta))
Optimisers.adjust(wide::InFloat32; options...) = InFloat32(Optimisers.adjust(
    wide.rule;
    options...,
))

function Optimisers._setup(rule, x::Borrowed{T}; cache) where {T <: AbstractFloat}
    chosen = sizeof(T) < sizeof(Float32) ? InFloat32(rule) : rule
    return invoke(Optimisers._setup, Tuple{Any, Any}, chosen, x; cache)
end

# The state of an Objective's named parts is named as they are.

function Optimisers.setup(rule::AbstractRule, parts::PyBridge.Named)
    return PyBridge.Named(
        parts.names,
        Dict{String, Any}(Optimisers.setup(rule, parts.values)),
    )
end

function Optimisers.update!(tree::PyBridge.Named, parts, gradients, higher...)
    update!(_ = nothing) = Optimisers.update!(tree.values, parts, gradients, higher...)
    is_fused = any(part -> part isa TorchArray, values(parts))
    _, updated = is_fused ? fused(update!, tree) : update!()
    return tree, parts isa PyBridge.Named ? parts : updated
end

Optimisers.adjust!(tree::PyBridge.Named, eta::Real) = Optimisers.adjust!(values(tree), eta)
Optimisers.adjust!(tree::PyBridge.Named; options...) = Optimisers.adjust!(
    values(tree);
    options...,
)
Optimisers.freeze!(tree::PyBridge.Named) = Optimisers.freeze!(values(tree))
Optimisers.thaw!(tree::PyBridge.Named) = Optimisers.thaw!(values(tree))

Optimisers.adjust(tree::PyBridge.Named, eta::Real) = adjusted_copy(tree, eta)
Optimisers.adjust(tree::PyBridge.Named; options...) = adjusted_copy(tree; options...)

function adjusted_copy(tree, args...; options...)
    copied = deepcopy(tree)
    Optimisers.adjust!(copied, args...; options...)
    return copied
end
