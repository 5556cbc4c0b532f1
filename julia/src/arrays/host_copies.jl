# Between Julia's own arrays and a device.

const HostArray = Union{Array, Handle, ViewOf{Union{Array, Handle}}}

function upload!(dest::TorchArray{T}, source::AbstractArray) where {T}
    values = source isa TorchArray ?
        Operand(source) :
        eltype(source) === T ? source : Array{T}(source)
    ask_torch(:copy_into, write_now(refuse_if_split(dest, "copy into")), values)
    return dest
end

"""
`x` on the device of `like`. One of Julia's arrays is copied there, as is the state that a rule makes
by `zeros` in its first step. If it is as long as a sharded `like`, each rank takes its part.
"""
function beside(like::TorchArray, @nospecialize(x))
    x isa AnyTorchArray && return strided(x)
    values = x isa Array ? x : x isa Tuple ? [x...] : collect(x)
    is_tensor_eltype(eltype(values)) ||
        throw(untraceable("be combined with a $(typeof(x)), which no tensor can hold"))
    target = similar(like, eltype(values), size(values))
    ask_torch(:copy_into, write_now(target), values)
    return target
end

function Base.Array{T, N}(a::TorchArray{S, N}) where {T, S, N}
    return download(T, refuse_if_split(a, "copy out"))
end

"If `a` is sharded, every rank must ask for it."
function download(::Type{T}, a::TorchArray{S, N}) where {T, S, N}
    fetch() = ask(:on_host, Operand(a), torch_dtype(S); receive = as_argument, own = true)
    return with_temporaries(() -> Array{T, N}(reshape(fetch(), size(a))))
end

Base.Array{T, N}(a::Wrapped) where {T, N} = Array{T, N}(strided(a))

for W in (Triangles..., TorchDiagonal)
    @eval Base.Matrix{T}(a::$W) where {T} = Matrix{T}(strided(a))
end

Base.collect(a::AnyTorchArray) = Array(a)

function Base.copyto!(dest::TorchArray, source::Union{AnyTorchArray, HostArray})
    length(source) == length(dest) || return copyto!(dest, 1, source, 1, length(source))
    values = reshape(source isa Wrapped ? strided(source) : source, size(dest))
    is_near = values isa Wrapped ||
        values isa TorchArray && place_of(values).device == place_of(dest).device
    return is_near ? write!(dest, values) : upload!(dest, values)
end

Base.copyto!(dest::HostArray, source::TorchArray) = copyto!(dest, Array(source))

for (D, S) in ((TorchArray, Union{TorchArray, HostArray}), (HostArray, TorchArray))
    @eval function Base.copyto!(
        dest::$D,
        to::Integer,
        source::$S,
        from::Integer,
        n::Integer,
    )
        copyto!(view(dest, to:(to + n - 1)), view(source, from:(from + n - 1)))
        return dest
    end
end

# These have no kernel here. They give Julia's own result, from a copy on the host.
for f in (:sortperm, :argmax, :argmin, :findmax, :findmin, :findall, :extrema)
    @eval Base.$f(a::TorchArray; options...) = $f(Array(a); options...)
end

Base.sort(a::TorchArray; options...) = beside(a, sort(Array(a); options...))

for f in (:partialsort, :partialsortperm)
    @eval function Base.$f(
        a::TorchArray{<:Any, 1},
        k::Union{Integer, OrdinalRange};
        options...,
    )
        return $f(Array(a), k; options...)
    end
end

for f in (:det, :logdet, :cond, :rank)
    @eval LinearAlgebra.$f(a::TorchArray{<:Any, 2}; options...) = LinearAlgebra.$f(
        Array(a);
        options...,
    )
end
