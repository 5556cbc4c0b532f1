# Recognising a rule that is only a formula: it can see no array's size, and can change nothing but its
# arguments. One call on many parameters, as one long array, then does what a call on each would.
#
# Its code may name only what is listed here. With those functions, whatever is not elementwise, such
# as a matrix product or an index, throws on a long array, and the step is then made the ordinary way.

const FORMULA_FUNCTIONS = Base.IdSet{Any}(Any[LinearAlgebra.axpy!, LinearAlgebra.axpby!])

for name in split(
        """
        + - * / ^ < <= > >= == != ! & | === isa ifelse abs abs2 sign sqrt cbrt inv hypot max min clamp
        exp exp2 expm1 log log2 log10 log1p sin cos tanh fma muladd copysign round floor ceil trunc
        mod rem div iseven isodd isnan isfinite isinf isnothing something identity real conj float
        oftype convert typeof eltype ndims eps zero one copy similar fill! clamp! map map!
        tuple first last get get! haskey isempty getindex setindex! throw error
        """,
    )
    push!(FORMULA_FUNCTIONS, getglobal(Base, Symbol(name)))
end

"What Julia's own lowering names in `Core` and `Base`, for keywords, closures and dots."
const LOWERED_NAMES = Symbol.(split(
    """
    broadcasted materialize materialize! literal_pow Val indexed_iterate getfield setfield! isdefined
    Box apply_type _typeof_captured_variable typeassert NamedTuple pairs kwcall merge UndefKeywordError
    """,
))

"Whether `value` is a constant, or a function that is a formula."
function is_formula(@nospecialize(value), seen = Base.IdSet{Any}())
    value isa Number && return is_tensor_eltype(typeof(value)) || value isa Irrational
    value isa Union{Nothing, String, Symbol} && return true
    value in FORMULA_FUNCTIONS && return true
    if value isa Type
        value <: Function && return has_only_formulas(value, seen)
        body = unwrap_unionall(value)
        body isa DataType || return false
        return isabstracttype(body) ?
            is_julias(body) :
            value <: Number && is_tensor_eltype(value)
    end
    value isa Union{Tuple, NamedTuple, Function} && !ismutable(value) || return false
    all(i -> is_formula(getfield(value, i), seen), 1:nfields(value)) || return false
    return !(value isa Function) || has_only_formulas(typeof(value), seen)
end

is_julias(@nospecialize(T::Type)) = Base.moduleroot(parentmodule(T)) in (Base, Core)

function has_only_formulas(@nospecialize(F::Type), seen)
    F in seen && return true
    push!(seen, F)
    unwrap_unionall(F) isa DataType && !is_julias(F) || return false
    is_allowed(part) = part isa GlobalRef ?
        isdefined(part.mod, part.name) && is_formula(getglobal(part.mod, part.name), seen) :
        is_formula(part, seen)
    matches = _methods_by_ftype(Tuple{F, Vararg{Any}}, -1, get_world_counter())
    return all(match -> all(is_allowed, parts_of(match.method)), matches)
end

const METHOD_PARTS = IdDict{Method, Vector{Any}}()

"The globals and constants that `method` names, and any statement of a kind that no formula has."
function parts_of(method::Method)
    return get!(METHOD_PARTS, method) do
        isdefined(method, :source) && !hasgenerator(method) || return Any[method]
        parts = Base.IdSet{Any}()
        foreach(x -> note_parts!(parts, x), uncompressed_ast(method).code)
        collect(Any, parts)
    end
end

function note_parts!(parts, @nospecialize(x))
    x isa Union{SSAValue, SlotNumber, NewvarNode, GotoNode} && return nothing
    x isa GlobalRef && x.mod in (Base, Core) && x.name in LOWERED_NAMES && return nothing
    x isa GotoIfNot && return note_parts!(parts, x.cond)
    x isa ReturnNode && return note_parts!(parts, x.val)
    is_plain = Meta.isexpr(x, (:call, :new, :static_parameter, :meta, :inbounds)) ||
        Meta.isexpr(x, :(=)) && first(x.args) isa SlotNumber
    is_plain && return foreach(arg -> note_parts!(parts, arg), x.args)
    push!(parts, x isa QuoteNode ? x.value : x)
    return nothing
end
