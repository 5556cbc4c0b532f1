# An Objective's curvature, as Julia's solvers take it. The work is `pybridge/_objective/curvature.py`'s.

"""
    PyBridge.Operator{T}

A matrix that is known by its products, from [`PyBridge.hessian`](@ref), [`PyBridge.jacobian`](@ref) or
[`PyBridge.gauss_newton`](@ref). It has `size`, `eltype`, `*`, `mul!`, `'` and `Matrix`, and `A(v)` is
`A * v`, so Krylov.jl and KrylovKit take it as it is. A product is an array like `similar(v)`.

It keeps the batches and dropout masks that it was made with, and a product is an error while the
weights differ from what they were. Its autograd graph is freed at [`release!`](@ref),
at the end of its scope, or when it is collected.
"""
struct Operator{T}
    object::Object
    size::Dims{2}
    name::String
    on_device::Bool
    subject::Any # see `cross`
    transposed::Bool
    sources::Any # its functions and batches, which `keep` must reach
end

function as_operator((dtype, size, name, on_device, subject)::Tuple, object::Object)
    T = julia_eltype(dtype, object)
    return Operator{T}(object, size, name, on_device, subject, false, nothing)
end

function with_fields(A::Operator{T}; changes...) where {T}
    field(name) = get(changes, name, getfield(A, name))
    return Operator{T}(map(field, fieldnames(Operator))...)
end

function to_python(A::Operator, ::Outbound)
    pointer = new_reference(A.object)
    return A.transposed ? consume(ptr -> attribute(ptr, :T), pointer) : pointer
end

function new_operator(obj::Objective, kind, functions, batch, keep_graph, keywords)
    callables, data = map(f -> python_callable(f, obj.wrap), functions),
        data_of(batch, keywords)
    A = ask_engine(obj, :new_operator, kind, callables, data, keep_graph)::Operator
    return with_fields(A; sources = (functions, get(keywords, :batches, nothing)))
end

"""
    PyBridge.hessian(obj::Objective, batch...; keep_graph, keywords...) -> PyBridge.Operator
    PyBridge.hessian(obj::Objective; batches, weights, keep_graph, keywords...)

The loss's Hessian on `batch` at the present weights, or its mean over `batches`.

On one batch the operator keeps its graph. Over `batches` each product computes them again, in the
memory of one. `keep_graph` overrides either.
"""
function hessian(obj::Objective, @nospecialize(batch...); keep_graph = nothing, keywords...)
    return new_operator(obj, "hessian", (), batch, keep_graph, keywords)
end

"""
    PyBridge.jacobian(obj::Objective, f, batch...; keywords...) -> PyBridge.Operator

The Jacobian of `f(model, batch...)`, flattened, by `obj.parameters`. Its `value` is a copy of that flat
result. The keywords are those of [`PyBridge.hessian`](@ref).

Over `batches`, and over ranks, the rows are stacked. `weights` scale each batch's rows by their square
roots, as weighted least squares needs.
"""
function jacobian(
    obj::Objective,
    f,
    @nospecialize(batch...);
    keep_graph = nothing,
    keywords...,
)
    return new_operator(obj, "jacobian", (f,), batch, keep_graph, keywords)
end

"""
    PyBridge.gauss_newton(obj::Objective, f, criterion, batch...; keywords...) -> PyBridge.Operator

`J' * H * J`, for the Jacobian `J` of `outputs = f(model, batch...)` and the Hessian `H` of
`criterion(outputs, batch...)` by the outputs. The keywords are those of [`PyBridge.hessian`](@ref).
"""
function gauss_newton(
    obj::Objective,
    f,
    criterion,
    @nospecialize(batch...);
    keep_graph = nothing,
    keywords...,
)
    return new_operator(obj, "gauss_newton", (f, criterion), batch, keep_graph, keywords)
end

Base.size(A::Operator) = A.size
Base.size(A::Operator, axis::Integer) = axis <= 2 ? A.size[axis] : 1
Base.eltype(::Type{Operator{T}}) where {T} = T
Base.adjoint(A::Operator) = with_fields(
    A;
    size = reverse(A.size),
    transposed = !A.transposed,
)
Base.transpose(A::Operator) = A'
LinearAlgebra.issymmetric(A::Operator) = A.name != "Jacobian"
LinearAlgebra.ishermitian(A::Operator) = LinearAlgebra.issymmetric(A)

function Base.getproperty(A::Operator, name::Symbol)
    name === :value || return getfield(A, name)
    return with_temporaries(() -> copy(as_array(A.object.value, A.on_device)))
end

Base.propertynames(A::Operator) = LinearAlgebra.issymmetric(A) ? () : (:value,)

function LinearAlgebra.mul!(
    y::AbstractVecOrMat,
    A::Operator,
    x::AbstractVecOrMat,
    α::Number = true,
    β::Number = false,
)
    check_factor(A, x)
    size(y) == (size(A, 1), size(x)[2:end]...) ||
        throw(DimensionMismatch(
            "the product of $A and an array of size $(size(x)) does not fit one of $(size(y)).",
        ))
    given = is_tensor_eltype(eltype(x)) ? x : Array{eltype(A)}(x)
    is_copy = isone(α) && iszero(β) && !(y isa Wrapped)
    is_direct = is_copy && y isa Vector{eltype(A)} && x isa Vector && !mightalias(x, y)
    with_temporaries() do
        is_direct &&
            return ask(:operator_times, A.object, given, A.transposed, y; A.subject)
        tensor = ask(:operator_times, A.object, given, A.transposed; A.subject)
        product = as_array(tensor, A.on_device || y isa AnyTorchArray)
        near = y isa AnyTorchArray || !(product isa TorchArray) ? product : Array(product)
        is_copy ? copyto!(y, near) : combine!(y, beside_if_torch(y, near), α, β)
    end
    return y
end

beside_if_torch(y, product) = product
beside_if_torch(y::AnyTorchArray, product::TorchArray) = copyto!(similar(y), product)

function check_factor(A::Operator, x::AbstractVecOrMat)
    size(x, 1) == size(A, 2) ||
        throw(DimensionMismatch(
            "$A needs a vector of $(size(A, 2)) elements, and this has $(size(x, 1)).",
        ))
    eltype(x) <: Union{AbstractFloat, Integer, Rational} ||
        throw(ArgumentError(
            "$A takes vectors of plain real numbers, and this has $(eltype(x)). Convert it, " *
                "or multiply its real and its imaginary part apart.",
        ))
    return nothing
end

function Base.:*(A::Operator{T}, x::AbstractVecOrMat) where {T}
    check_factor(A, x)
    y = similar(x, promote_type(T, eltype(x)), (size(A, 1), size(x)[2:end]...))
    return LinearAlgebra.mul!(y, A, x)
end

Base.:*(x::AdjOrTrans{<:Any, <:AbstractVector}, A::Operator) = (A' * parent(x))'

function LinearAlgebra.dot(x::AbstractVector, A::Operator, y::AbstractVector)
    return LinearAlgebra.dot(x, A * y)
end

# KrylovKit calls an operator, and with `Val(true)` it asks for the adjoint.
(A::Operator)(x::AbstractVector, ::Val{false} = Val(false)) = A * x
(A::Operator)(x::AbstractVector, ::Val{true}) = A' * x

function Base.Matrix{T}(A::Operator) where {T}
    dense() = ask(:operator_dense, A.object, A.transposed; A.subject)
    return with_temporaries(() -> Matrix{T}(borrow(dense())))
end

Base.Matrix(A::Operator{T}) where {T} = Matrix{T}(A)
Base.Array(A::Operator) = Matrix(A)

isreleasable(::Operator) = true

function release!(A::Operator)
    lease_of(A.object).live && can_enter() && ask(:release, A.object; A.subject)
    return release!(A.object)
end

function Base.show(io::IO, A::Operator{T}) where {T}
    name = A.transposed && !LinearAlgebra.issymmetric(A) ? "transposed $(A.name)" : A.name
    state = lease_of(A.object).live ? "" : ", released"
    return print(
        io,
        "PyBridge.Operator{",
        T,
        "}(",
        join(A.size, '×'),
        " ",
        name,
        state,
        ")",
    )
end
