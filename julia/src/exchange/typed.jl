# Asking for a handle of a given type, and making one of Julia's own data.

"""
    borrow(Matrix{Float32}, x) -> TensorHandle{Float32, 2}
    borrow(AbstractMatrix{Float32}, x)

`borrow(x)`, with a type that the compiler knows. An `Array` type asks for a packed, writable tensor on
the host, and any other array type for an instance of itself. Nothing is converted: a tensor that
does not fit is an [`ExchangeError`](@ref).
"""
@inline function borrow(::Type{A}, x) where {A <: AbstractArray}
    found = borrow(x)
    found isa borrowed_type(A) && return found
    plain = found isa CopyHandle ? unhooked(found) : found
    plain isa borrowed_type(A) && return plain
    return throw_misfit(A, found, found !== x)
end

borrowed_type(::Type{A}) where {A} = A
borrowed_type(::Type{Array}) = TensorHandle
borrowed_type(::Type{Array{T}}) where {T} = TensorHandle{T}
borrowed_type(::Type{Array{T, N} where {T}}) where {N} = TensorHandle{T, N} where {T}
borrowed_type(::Type{Array{T, N}}) where {T, N} = TensorHandle{T, N}

@noinline function throw_misfit(A::Type, @nospecialize(found), is_new::Bool)
    T, N = eltype(found), ndims(found)
    cure = A <: Array && Array{T, N} <: A ?
        "It is not packed, not writable or not on the host. Ask for `AbstractArray{$T, $N}`, " *
            "or borrow `t.cpu().clone().contiguous()`." :
        "Ask for that element type and rank, or convert or reshape it in Python first."
    is_new && release!(found)
    throw(ExchangeError(
        "asked to borrow a $A, but the tensor gives a $(typeof(found)). $cure",
    ))
end

# Generic code stores `similar(x)` in a field of type `typeof(x)`.
Base.convert(::Type{TensorHandle{T, N}}, h::CopyHandle{T, N}) where {T, N} = unhooked(h)

for H in (:TensorHandle, :CopyHandle, :StridedHandle)
    @eval begin
        $H{T, N}(A::AbstractArray) where {T, N} = owning($H{T, N}, Array{T, N}(A))
        function Base.convert(::Type{$H{T, N}}, A::AbstractArray) where {T, N}
            return A isa $H{T, N} ? A : $H{T, N}(A)
        end
    end
end
