# Python objects as Julia values. Every function here leaves its argument's reference alone.

function as_int(ptr::PyPtr)
    overflow = Ref{Cint}(0)
    value = CPython.PyLong_AsLongLongAndOverflow(ptr, overflow)
    overflow[] == 0 && return Int(value)
    return parse(BigInt, consume(as_string, CPython.PyNumber_ToBase(ptr, 16)))
end

function as_string(ptr::PyPtr)
    encoded = CPython.PyUnicode_AsEncodedString(ptr, "utf-8", "surrogateescape")
    return consume(CPython.bytes_to_string, encoded)
end

as_julia_value(ptr::PyPtr) = lent_value(consume(as_int, attribute(ptr, :_token))::Int)

"`f` of each item of the iterable `ptr`."
function map_items(f::F, ptr::PyPtr) where {F}
    return consume(CPython.PySequence_Tuple(ptr)) do items
        Any[f(item(items, i)) for i in 1:CPython.PyTuple_Size(items)]
    end
end

"`key(k) => value(v)` for each item of the mapping `ptr`."
function map_pairs(key::K, value::V, ptr::PyPtr) where {K, V}
    return consume(CPython.PyMapping_Items(ptr)) do items
        map_items(pair -> Pair{Any, Any}(key(item(pair, 1)), value(item(pair, 2))), items)
    end
end

"Stands for a Python object that has no plain Julia value."
struct NotPlain end

const NUMPY_GENERIC = Ref(NULL) # the class of all NumPy's scalars, once NumPy is imported

function is_numpy_scalar(ptr::PyPtr)
    if NUMPY_GENERIC[] == NULL
        numpy = CPython.PyDict_GetItemString(CPython.PyImport_GetModuleDict(), "numpy")
        numpy != NULL && CPython.hasattr(numpy, "generic") || return false
        NUMPY_GENERIC[] = checked(attribute(numpy, :generic))
    end
    return isinstance(ptr, NUMPY_GENERIC[])
end

const NUMPY_TYPES = Dict{String, DataType}(
    DLPack.name(DLPack.dtype_of(T)) => T
    for T in uniontypes(Union{Bool, BitInteger, IEEEFloat, ComplexF32, ComplexF64})
    if DLPack.dtype_of(T) !== nothing
)

"A number of the same type. One that Julia has no type for, such as a `longdouble`, is not plain."
function as_numpy_scalar(ptr::PyPtr)
    unboxed = consume(as_result, call(:unbox_numpy_scalar, ptr))
    return unboxed === nothing ? NotPlain() : convert(NUMPY_TYPES[unboxed[1]], unboxed[2])
end

"The value of `None`, a bool, a number, a string, or what Julia itself sent."
function as_scalar(ptr::PyPtr)
    ptr == py.None && return nothing
    ptr == py.True && return true
    ptr == py.False && return false
    isinstance(ptr, py.int) && return as_int(ptr)
    isinstance(ptr, py.float) && return CPython.PyFloat_AsDouble(ptr)
    if isinstance(ptr, py.complex)
        return complex(
            CPython.PyComplex_RealAsDouble(ptr),
            CPython.PyComplex_ImagAsDouble(ptr),
        )
    end
    type = CPython.type_of(ptr)
    type == HALF.JuliaSymbol && return Symbol(as_string(ptr))
    isinstance(ptr, py.str) && return as_string(ptr)
    type == HALF.JuliaValue && return as_julia_value(ptr)
    is_numpy_scalar(ptr) && return as_numpy_scalar(ptr)
    if type == HALF.Operator
        parts = consume(as_result, call(:operator_parts, ptr))
        return as_operator(parts, Object(incref(ptr)))
    end
    is_objective = halves_connected() && isinstance(ptr, HALF.Objective)
    return is_objective ? as_objective(ptr) : NotPlain()
end

"""
What Python's `Objective` holds of Julia's. It holds their engine weakly, since the loss or the model
may refer to Python's `Objective`, and a cycle through both heaps is never collected.
"""
mutable struct Twin
    engine::WeakRef
    const with_engine::Any # a function from the engine to Julia's `Objective`
end

"Python's `Objective` as Julia's. It is the same one, by `===`, for as long as Julia holds it."
function as_objective(front::PyPtr)
    twin = consume(as_julia_value, call(:twin_of, front))::Twin
    engine = twin.engine.value
    if engine === nothing
        engine = Object(attribute(front, :_engine), UNSCOPED)
        twin.engine = WeakRef(engine)
    end
    return twin.with_engine(engine)
end

"Python's `Operator` as Julia's. `training/` has the method."
function as_operator end

const MAX_TUPLE = 1_000_000

# A value and its spelt-out length. In a tuple, each value's type would be compiled for, however large.
const Sized = Pair{Any, Int}

const NONE_SEEN = Dict{PyPtr, Sized}() # shared, so that a flat tuple needs no table

"The containers met so far in one conversion."
Base.@kwdef mutable struct Nesting
    seen::Dict{PyPtr, Sized} = NONE_SEEN # it holds references to them
    depth::Int = 0
end

"`convert(nesting)` of the container `ptr`, or what that gave when `ptr` was first met."
function once(convert::F, ptr::PyPtr, ::Nothing) where {F}
    nesting = Nesting()
    try
        return once(convert, ptr, nesting)
    finally
        foreach(CPython.Py_DecRef, keys(nesting.seen))
    end
end

function once(convert, ptr::PyPtr, nesting::Nesting)
    haskey(nesting.seen, ptr) && return first(nesting.seen[ptr])
    nesting.depth = deeper(nesting.depth)
    sized::Sized = convert(nesting)
    (nesting.depth -= 1) == 0 && return first(sized)
    isempty(nesting.seen) && (nesting.seen = empty(NONE_SEEN))
    nesting.seen[incref(ptr)] = sized
    return first(sized)
end

"A Julia tuple holds those inside it by value, so shared ones count each time."
function as_tuple(convert::F, ptr::PyPtr, nesting::Nesting) where {F}
    inner = Ref(0)
    items = map_items(ptr) do x
        value = convert(x, nesting)
        inner[] += last(get(nesting.seen, x, Sized(nothing, 0)))
        value
    end
    inner[] <= MAX_TUPLE && return Sized(Tuple(items), inner[] + length(items))
    throw(ExchangeError(
        "the tuples inside a tuple have more than $MAX_TUPLE elements in all. Use lists.",
    ))
end

"What a property or a call gives: immutable values convert, and the rest keep their identity."
function as_result(ptr::PyPtr, nesting = nothing)
    value = as_scalar(ptr)
    value isa NotPlain || return value
    CPython.type_of(ptr) == py.tuple || return Object(incref(ptr))
    return once(inner -> as_tuple(as_result, ptr, inner), ptr, nesting)
end

"A handle on a DLPack producer, and whether `ptr` is a plain torch tensor. `exchange/` has the methods."
function borrow_argument end
function is_tensor end

"What a Julia function receives from Python: containers convert too, and tensors are borrowed."
function as_argument(ptr::PyPtr, nesting = nothing)
    value = is_tensor(ptr) ? borrow_argument(ptr) : as_scalar(ptr)
    value isa NotPlain || return value
    if any(type -> isinstance(ptr, type), (py.tuple, py.list, py.dict))
        return once(inner -> as_container(ptr, inner), ptr, nesting)
    end
    return isproducer(ptr) ? borrow_argument(ptr) : Object(incref(ptr))
end

function as_container(ptr::PyPtr, nesting::Nesting)
    convert = x -> as_argument(x, nesting)
    isinstance(ptr, py.list) && return Sized(map_items(convert, ptr), 0)
    isinstance(ptr, py.dict) &&
        return Sized(as_dict(Dict{Any, Any}, convert, convert, ptr), 0)
    items, size = as_tuple(as_argument, ptr, nesting)
    CPython.hasattr(ptr, "_fields") || return Sized(items, size)
    names = consume(as_result, attribute(ptr, :_fields))
    return Sized(NamedTuple{map(Symbol, names)}(items), size)
end

function as_dict(::Type{D}, key, value, ptr::PyPtr) where {D}
    dict = D()
    for (count, pair) in enumerate(map_pairs(key, value, ptr))
        length(push!(dict, pair)) == count || refuse_collision("Julia", first(pair))
    end
    return dict
end

"Item `i` of a Python list, as `as_argument` gives it."
list_item(list::Object, i::Int) = guarded(() -> as_argument(list_pointer(list, i)))
list_pointer(list, i::Int) = checked(CPython.PyList_GetItem(lease_of(list).object, i - 1))

function isproducer(ptr::PyPtr)
    return CPython.hasattr(ptr, "__dlpack__") && !isinstance(ptr, CPython.type_of(py.int))
end

"The types that `convert` makes of an `Object`."
const Plain = Union{Number, AbstractString, Tuple, Array, Dict}

for P in uniontypes(Plain)
    @eval Base.convert(::Type{T}, object::Object) where {T <: $P} = with_pointer(
        ptr -> as_type(T, ptr),
        object,
    )::T
end

function as_type(::Type{T}, ptr::PyPtr) where {T}
    value = as_result(ptr)
    value isa Object && T <: Plain || return convert(T, value)
    release!(value)
    name = consume(as_string, attribute(CPython.type_of(ptr), :__name__))
    throw(ExchangeError(
        "a Python $name cannot be converted to $T. Convert it in Python first.",
    ))
end

function as_type(::Type{T}, ptr::PyPtr) where {T <: Number}
    return convert(T, consume(as_scalar, call(:number, ptr)))
end

function as_type(::Type{T}, ptr::PyPtr) where {T <: Tuple}
    return convert(T, Tuple(map_items(as_result, ptr)))
end

function as_type(::Type{T}, ptr::PyPtr) where {T <: Array}
    isproducer(ptr) && return with_temporaries(() -> T(borrow_argument(ptr)))
    items = map_items(x -> as_type(eltype(T), x), ptr)
    return convert(T, eltype(T) === Any && !isconcretetype(T) ? identity.(items) : items)
end

function as_type(::Type{T}, ptr::PyPtr) where {T <: Dict}
    K, V = isconcretetype(T) ? (keytype(T), valtype(T)) : (Any, Any)
    return convert(T, as_dict(Dict{K, V}, k -> as_type(K, k), v -> as_type(V, v), ptr))
end
