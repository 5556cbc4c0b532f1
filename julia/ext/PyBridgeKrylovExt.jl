"""
Krylov.jl makes its work vectors from the type of the right-hand side. A handle's type owns no memory,
and a `TorchArray`'s names no device.
"""
module PyBridgeKrylovExt

using Krylov: Krylov, KrylovConstructor
using PyBridge: PackedHandle, StridedHandle, TorchArray

Krylov.ktypeof(::PackedHandle{T, 1}) where {T} = Vector{T}
Krylov.ktypeof(::StridedHandle{T, 1}) where {T} = Vector{T}

function vectors_like(A, b::TorchArray)
    empty = similar(b, 0)
    right = size(A, 2) == length(b) ? b : similar(b, size(A, 2))
    return KrylovConstructor(b, right; vm_empty = empty, vn_empty = empty)
end

for name in names(Krylov)
    endswith(String(name), "Workspace") || continue
    hasmethod(getfield(Krylov, name), Tuple{KrylovConstructor{Vector, Vector}}) || continue
    @eval function Krylov.$name(A, b::TorchArray{<:Any, 1}; options...)
        return Krylov.$name(vectors_like(A, b); options...)
    end
end

end
