# Calling a function on traced numbers, as Julia would call it on plain ones.
#
# A direct call would go wrong in silence in two ways. A `Traced{Float32}` is no `Float32`, so it picks
# other methods and fails tests of its type. And the function runs once for all the elements, so a
# write or a random draw would happen once too. So its lowered code is followed here, a statement at
# a time: each call gets the method for the plain types, and each write is seen. What cannot be
# followed throws an `ArgumentError`, whose text goes after "because".

"The mutable objects that one run of a function has made. It may write to those alone."
const Locals = Vector{Any}

const PLAIN_TYPES = IdDict{Any, Any}()

"`T`, with each `Traced{S}` in it as `S`. The function that is followed sees no other types."
function plain_type(@nospecialize(T))
    T isa DataType && !isempty(T.parameters) || return T
    return get!(PLAIN_TYPES, T) do
        T <: Traced && return only(T.parameters)
        plain = Any[plain_type(parameter) for parameter in T.parameters]
        all(splat(===), zip(plain, T.parameters)) ? T : T.name.wrapper{plain...}
    end
end

plain_typeof(@nospecialize(x)) = plain_type(typeof(x))
holds_traced(@nospecialize(x)) = plain_typeof(x) !== typeof(x)

"A method's lowered code, and the values of its `where` parameters."
struct Body
    method::Method
    code::CodeInfo
    parameters::SimpleVector
end

"By the types of a call: the `Body` to follow, or `nothing` if it can be called directly."
const BODIES = IdDict{Any, Union{Nothing, Body}}()
const BODIES_WORLD = Ref{UInt}(0)

"Return `f(args...)`."
function follow(@nospecialize(f), args::Vector{Any}, locals::Locals = Locals())
    f isa Builtin && return follow_builtin(f, args, locals)
    if BODIES_WORLD[] != get_world_counter()
        # A method has been defined.
        BODIES_WORLD[] = get_world_counter()
        empty!(BODIES)
    end
    types = Tuple{Typeof(f), Any[Typeof(arg) for arg in args]...}
    body = get(BODIES, types, missing)
    body === missing && (body = BODIES[types] = body_for(f, args, types))
    body === nothing || return follow_body(body, f, args, locals)
    result = call_directly(f, args)
    f isa Type && ismutable(result) && push!(locals, result)
    return result isa Type ? plain_type(result) : result
end

"A traced number that is converted to a plain type stays traced."
function call_directly(@nospecialize(f), args::Vector{Any})
    T = f === convert ? first(args) : f
    is_conversion = T isa DataType &&
        T <: Number &&
        T !== Bool &&
        is_tensor_eltype(T) &&
        any(holds_traced, args)
    is_conversion || return f(args...)
    traced = T <: Complex ? Complex{Traced{real(T)}} : Traced{T}
    return f === convert ? traced(last(args)) : traced(args...)
end

function body_for(@nospecialize(f), args::Vector{Any}, @nospecialize(types))
    plain, direct = plain_type(types), _which(types; raise = false)
    argument_types = Tuple{plain.parameters[2:end]...}
    direct !== nothing && is_ours(direct.method) && return nothing
    found = @something _which(plain; raise = false) throw(MethodError(f, (args...,)))
    (; method, sparams) = found
    has_stand_in = direct !== nothing || f isa Type
    (has_stand_in && is_arithmetic(f, args, method) || f === Base.vect) && return nothing
    plain === types &&
        Compiler.is_effect_free(infer_effects(f, argument_types)) &&
        return nothing
    code = hasgenerator(method) ?
        only(code_lowered(f, argument_types)) :
        uncompressed_ast(method)
    return Body(method, code, sparams)
end

"Whether `method` records an operation, or reads a `TorchArray`."
function is_ours(method::Method)
    return method.module === (@__MODULE__) &&
        basename(dirname(String(method.file))) == "arrays" &&
        !endswith(String(method.name), '!')
end

is_number(@nospecialize(x)) = x isa Union{Traced, Complex, Rational, AbstractIrrational} ||
    x isa Number && isprimitivetype(typeof(x))

"""
Whether this is one of Base's functions of numbers. Its method for floats works on their bits, so
the one for any `Real` stands in, if there is one. The tests compare the two, for each function that Base exports.
"""
function is_arithmetic(@nospecialize(f), args::Vector{Any}, method::Method)
    is_bases = f isa Type ?
        f <: Union{Complex, AbstractFloat, Integer} :
        Base.moduleroot(parentmodule(typeof(f))) in (Base, LinearAlgebra)
    is_setting(x) = x isa Union{Type, Val, RoundingMode, typeof(^)}
    takes_anything = Tuple{Typeof(f), fill(Any, length(args))...} <: method.sig
    takes_numbers = any(is_number, args) && all(x -> is_number(x) || is_setting(x), args)
    return is_bases && takes_numbers && !takes_anything
end

# Methods

struct Frame
    body::Body
    slots::Vector{Any}
    results::Vector{Any} # of each statement
    locals::Locals
end

"What a slot holds while its variable has no value."
struct Unset end

function follow_body(body::Body, @nospecialize(f), args::Vector{Any}, locals::Locals)
    (; method, code) = body
    slots = fill!(Vector{Any}(undef, length(code.slotflags)), Unset())
    fixed = method.nargs - 1 - method.isva
    slots[1] = f
    copyto!(slots, 2, args, 1, fixed)
    method.isva && (slots[fixed + 2] = (args[(fixed + 1):end]...,))
    frame, next = Frame(body, slots, Vector{Any}(undef, length(code.code)), locals), 1
    while true
        statement, at = code.code[next], next
        next += 1
        if statement isa ReturnNode
            return value_in(frame, statement.val)
        elseif statement isa GotoNode
            next = statement.label
        elseif statement isa GotoIfNot
            value_in(frame, statement.cond)::Bool || (next = statement.dest)
        elseif statement isa NewvarNode
            slots[statement.slot.id] = Unset()
        else
            frame.results[at] = value_in(frame, statement)
        end
    end
end

const HINTS = (:meta, :inbounds, :inline, :noinline, :loopinfo, :purity) # to the compiler
const PRESERVES = (:gc_preserve_begin, :gc_preserve_end) # A frame holds its values anyway.

function value_in(frame::Frame, @nospecialize(x))
    x isa SSAValue && return frame.results[x.id]
    x isa GlobalRef && return getglobal(x.mod, x.name)
    x isa QuoteNode && return x.value
    if x isa SlotNumber
        frame.slots[x.id] isa Unset && throw(UndefVarError(frame.body.code.slotnames[x.id]))
        return frame.slots[x.id]
    end
    (Meta.isexpr(x, :enter) || nameof(typeof(x)) === :EnterNode) &&
        throw(ArgumentError("it has a `try`, and a kernel throws nothing"))
    x isa Expr || return x
    (; head, args) = x
    rest() = Any[value_in(frame, args[i]) for i in 2:length(args)]
    head === :call && return follow(value_in(frame, args[1]), rest(), frame.locals)
    head === :static_parameter && return frame.body.parameters[args[1]]
    head === :boundscheck && return true
    (head in HINTS || head in PRESERVES) && return nothing
    if head === :(=)
        args[1] isa SlotNumber || refuse_effect("sets a global")
        return frame.slots[args[1].id] = value_in(frame, args[2])
    elseif head === :new || head === :splatnew
        fields = head === :new ? rest() : Any[only(rest())...]
        return new_object(value_in(frame, args[1]), fields, frame.locals)
    elseif head === :isdefined
        name = only(args)
        name isa SlotNumber && return !(frame.slots[name.id] isa Unset)
        return name isa GlobalRef ?
            isdefined(name.mod, name.name) :
            !(value_in(frame, name) isa TypeVar)
    end
    return refuse_effect("calls `$(frame.body.method.name)`, which is not plain Julia code")
end

function refuse_effect(what::String)
    throw(ArgumentError(
        "it $what. It runs once for all the elements, so it may not write, print or draw " *
            "random numbers (for noise, use `randn!(similar(x))`)",
    ))
end

"A `T`, such as a closure. A parameter that is the type of a traced field becomes that type."
function new_object(@nospecialize(T), fields::Vector{Any}, locals::Locals)
    if T <: NamedTuple
        any(holds_traced, fields) && return NamedTuple{fieldnames(T)}((fields...,))
    elseif any(holds_traced, fields)
        general, parameters = unwrap_unionall(T.name.wrapper), Any[T.parameters...]
        for (declared, field) in zip(general.types, fields)
            i = findfirst(parameter -> parameter === declared, Any[general.parameters...])
            i !== nothing && holds_traced(field) && (parameters[i] = typeof(field))
        end
        T = isempty(parameters) ? T : T.name.wrapper{parameters...}
        for (i, field) in enumerate(fields)
            fieldtype(T, i) <: Traced && (fields[i] = fieldtype(T, i)(field))
        end
    end
    object = new_struct(T, fields)
    ismutable(object) && push!(locals, object)
    return object
end

# Julia's built-in functions

"Those that only pass a value on, whatever it is."
const CARRIERS = Symbol.(split(
    """
    tuple svec getfield nfields isdefined ifelse throw
    arrayref arraylen arraysize memoryrefnew memoryrefget memoryrefoffset
    """,
))

"Those that write or run other code, apart from the ones whose names end in `!`."
const IMPURE = r"!$|arrayset|pointerset|atomic_|llvmcall|invoke|_call_|finalizer"

function follow_builtin(@nospecialize(f), args::Vector{Any}, locals::Locals)
    name = nameof(f)
    if name === :_apply_iterate
        return follow(args[2], Any[x for group in args[3:end] for x in group], locals)
    elseif name === :typeof
        return plain_typeof(only(args))
    elseif name === :sizeof && holds_traced(only(args))
        return sizeof(plain_typeof(only(args)))
    elseif name === :isa
        return holds_traced(args[1]) ?
            plain_typeof(args[1]) <: args[2] :
            args[1] isa args[2]
    elseif name === :typeassert
        follow_builtin(isa, args, locals) && return args[1]
    elseif name === :setfield! && any(object -> object === args[1], locals)
        return f(args...)
    elseif name ∉ (:getfield, :tuple) && occursin(IMPURE, String(name))
        refuse_effect("changes a value that outlasts it (by `$name`)")
    elseif any(holds_traced, args)
        name === :(===) && plain_typeof(args[1]) !== plain_typeof(args[2]) && return false
        name === :(===) &&
            throw(ArgumentError("`===` compares bits (use `==`, `isequal` or `isnan`)"))
        name in CARRIERS || throw(ArgumentError("a kernel lacks the instruction `$name`"))
    end
    return f(args...)
end
