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
function map_items(f, ptr::PyPtr)
    return consume(CPython.PySequence_Tuple(ptr)) do items
        Any[f(item(items, i)) for i in 1:CPython.PyTuple_Size(items)]
    end
end

"`key(k) => value(v)` for each item of the mapping `ptr`."
function map_pairs(key, value, ptr::PyPtr)
    return consume(CPython.PyMapping_Items(ptr)) do items
        map_items(pair -> Pair{Any, Any}(key(item(pair, 1)), value(item(pair, 2))), items)
    end
end

"Stands for a Python object that has no plain Julia value."
struct NotPlain end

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
    type == HALF.symbol_class && return Symbol(as_string(ptr))
    isinstance(ptr, py.str) && return as_string(ptr)
    type == HALF.value_class && return as_julia_value(ptr)
    halves_connected() && isinstance(ptr, HALF.objective_class) && return as_objective(ptr)
    return NotPlain()
end

# Python's Objective roots one Julia twin, so that the handles are the same at every call.
function as_objective(ptr::PyPtr)
    twin = consume(as_scalar, attribute(ptr, :_twin))
    twin === nothing || return twin
    twin = consume(objective_around, attribute(ptr, :_engine))
    consume(new_julia_value(twin)) do value
        checked(CPython.PyObject_SetAttrString(ptr, "_twin", value))
    end
    return twin
end

"What a property or a call gives: immutable values convert, and the rest keep their identity."
function as_result(ptr::PyPtr, depth::Int = 0)
    value = as_scalar(ptr)
    value isa NotPlain || return value
    CPython.type_of(ptr) == py.tuple || return Object(incref(ptr))
    return Tuple(map_items(x -> as_result(x, deeper(depth)), ptr))
end

"What a Julia function receives from Python: containers convert too, and tensors are borrowed."
function as_argument(ptr::PyPtr, depth::Int = 0)
    value = CPython.type_of(ptr) == TORCH[].Tensor ? borrow_argument(ptr) : as_scalar(ptr)
    value isa NotPlain || return value
    convert_item = x -> as_argument(x, deeper(depth))
    if isinstance(ptr, py.tuple)
        items = Tuple(map_items(convert_item, ptr))
        CPython.hasattr(ptr, "_fields") || return items
        names = consume(as_result, attribute(ptr, :_fields))
        return NamedTuple{map(Symbol, names)}(items)
    end
    isinstance(ptr, py.list) && return map_items(convert_item, ptr)
    isinstance(ptr, py.dict) &&
        return Dict{Any, Any}(map_pairs(convert_item, convert_item, ptr))
    isproducer(ptr) && return borrow_argument(ptr)
    return consume(as_result, call(helper(:values, :unbox_numpy_scalar), (ptr,)))
end

"A handle that, if it goes on to be an Objective's batch, brings the tensor's graph along."
function borrow_argument(ptr::PyPtr)
    handle = borrow_from(ptr, current_scope())
    torch = TORCH[]
    torch.Tensor != NULL && isinstance(ptr, torch.Tensor) || return handle
    requires_grad = identity_of(checked(CPython.PyObject_GetAttr(ptr, torch.requires_grad)))
    # In this order, since testing a type that is not inferred costs half as much as the borrow.
    if requires_grad == py.True && handle isa Handle
        handle.lease.origin = checked(CPython.PyWeakref_NewRef(ptr, NULL))
    end
    return handle
end

function isproducer(ptr::PyPtr)
    return CPython.hasattr(ptr, "__dlpack__") && !isinstance(ptr, CPython.type_of(py.int))
end

"The types that `convert` makes of an `Object`."
const Plain = Union{Number, AbstractString, Tuple, Array, Dict}

for P in Base.uniontypes(Plain)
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
    return convert(T, consume(as_scalar, call(helper(:values, :number), (ptr,))))
end

function as_type(::Type{T}, ptr::PyPtr) where {T <: Tuple}
    return convert(T, Tuple(map_items(as_result, ptr)))
end

function as_type(::Type{T}, ptr::PyPtr) where {T <: Array}
    isproducer(ptr) && return with_temporaries(() -> T(borrow_from(ptr, current_scope())))
    items = map_items(x -> as_type(eltype(T), x), ptr)
    return convert(T, eltype(T) === Any && !isconcretetype(T) ? identity.(items) : items)
end

function as_type(::Type{T}, ptr::PyPtr) where {T <: Dict}
    K, V = isconcretetype(T) ? (keytype(T), valtype(T)) : (Any, Any)
    return convert(T, Dict{K, V}(map_pairs(k -> as_type(K, k), v -> as_type(V, v), ptr)))
end
