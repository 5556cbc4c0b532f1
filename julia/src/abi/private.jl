# fatou-ignore-file discouraged-function: this file owns a C ABI
# fatou-ignore-file unused-import: the other files use these names

# Every name of Julia's that it does not promise to keep. No other file uses one but through this.

function check_version(version::VersionNumber)
    version < v"1.13-" && return nothing
    throw(SetupError(
        "Julia $version is newer than PyBridge supports. Use 1.10 to 1.12: from Python, " *
            "`pybridge setup` installs one beside it, and with juliaup, run `juliaup add 1.12`.",
    ))
end

check_version(VERSION)

using Base:
    ACTIVE_PROJECT,
    BitInteger,
    IEEEFloat,
    InterpreterIP,
    JLOptions,
    MainInclude,
    RangeIndex,
    RedirectStdStream,
    RefValue,
    ReinterpretArray,
    ReshapedArray,
    _methods_by_ftype,
    _which,
    add_sum,
    atexit_hooks,
    datatype_alignment,
    fieldindex,
    gc_num,
    get_world_counter,
    hasgenerator,
    infer_effects,
    isdeprecated,
    kwarg_decl,
    libllvm_path,
    libllvm_version,
    loaded_modules_array,
    mul_prod,
    power_by_squaring,
    print_array,
    reduced_indices,
    rewrap_unionall,
    set_active_project,
    setindex_shape_check,
    sigatomic_begin,
    sigatomic_end,
    size_to_strides,
    uncompressed_ast,
    uniontypes,
    unwrap_unionall
using Core:
    Builtin,
    CodeInfo,
    CodeInstance,
    Compiler,
    GotoIfNot,
    GotoNode,
    MethodInstance,
    NewvarNode,
    ReturnNode,
    SSAValue,
    SimpleVector,
    SlotNumber,
    TypeName,
    Typeof,
    kwcall
using Base.Experimental: register_error_hint
using Base.GC: enable_finalizers, in_finalizer
using Base.Broadcast: check_broadcast_axes
using LinearAlgebra: AdjOrTrans, StructuredMatrixStyle
using Serialization: ser_version, serialize_type, writeheader
using Base.Multimedia: displays
import Base: dataids, mapreducedim!, mightalias, rtoldefault, unaliascopy
import Serialization: should_send_whole_type

"The object that every alias of `array` keeps alive."
buffer(array::Array) = @static VERSION >= v"1.11" ? array.ref.mem : array

waits_for(task::Task, other::Task) = task.queue === other.donenotify.waitq

"The type `T` with `f` of each of its parameters."
with_parameters(f, T::DataType) = T.name.wrapper{map(f, collect(T.parameters))...}

isprecompiling() = ccall(:jl_generating_output, Cint, ()) == 1

"By a bit of its header, for which Julia 1.10 has no function."
function is_loaded_from_cache(@nospecialize(x))
    return GC.@preserve(x, unsafe_load(Ptr{UInt}(Runtime.address_of(x)), 0)) & 4 != 0
end

"An instance of `T` with these fields, past its constructors."
function new_struct(T::Type, fields::Vector{Any})
    return @ccall jl_new_structv(T::Any, fields::Ptr{Any}, length(fields)::UInt32)::Any
end

"The parts of Julia's own C runtime that sharing a thread with Python takes."
module Runtime

using ..PyBridge: in_finalizer

"""
    @outside ccall(...)

A `ccall` during which a collection does not wait for this thread. Whatever may need the GIL is called
so: the thread that holds the GIL may be the one that collects.
"""
macro outside(call)
    if VERSION >= v"1.12"
        # which compiles the marks in line
        _, address, result, types, args... = call.args
        typed = map((x, T) -> :($x::$T), args, types.args)
        return esc(:(@ccall gc_safe = true $(Expr(:$, address))($(typed...))::$result))
    end
    _, address, result, _, args... = map(esc, call.args)
    roots, values = ([gensym() for _ in args] for _ in 1:2)
    T = map(esc, call.args[4].args)
    converted = map((root, T, x) -> :($root = Base.cconvert($T, $x)), roots, T, args)
    unwrapped = map(
        (x, T, root) -> :($x = Base.unsafe_convert($T, $root)),
        values,
        T,
        roots,
    )
    return quote
        address = $address
        $(converted...)
        GC.@preserve $(roots...) begin
            $(unwrapped...)
            state = ccall(:jl_gc_safe_enter, Int8, ())
            value = ccall(address, $result, ($(T...),), $(values...))
            ccall(:jl_gc_safe_leave, Cvoid, (Int8,), state)
        end
        value
    end
end

sleep_outside() = @outside ccall(cglobal(:uv_sleep), Cvoid, (Cuint,), typemax(Cuint))

"Tells boxes apart. An `IdDict` would hash all that an immutable value holds, shared parts each time."
address_of(@nospecialize(x)) = UInt(ccall(:jl_value_ptr, Ptr{Cvoid}, (Any,), x))

const Word = Ref{UInt}
const STACK_IR = "%here = alloca i8\n%address = ptrtoint i8* %here to i64\nret i64 %address"

@noinline stack_pointer() = Base.llvmcall(STACK_IR, UInt, Tuple{})
precompile(stack_pointer, ()) # since `--compile=min` cannot interpret it

"The address below which this task has too little stack left for Python and for an error's report."
function stack_floor()
    unused, low, high = Word(0), Word(0), Word(0)
    @ccall jl_active_task_stack(
        current_task()::Any,
        unused::Word,
        unused::Word,
        low::Word,
        high::Word,
    )::Cvoid
    return low[] + min(2^20, (high[] - low[]) ÷ 4)
end

"Outside such a region only the main thread serves timers and sockets, and it may be in Python."
enter_threaded_region() = ccall(:jl_enter_threaded_region, Cvoid, ())
exit_threaded_region() = ccall(:jl_exit_threaded_region, Cvoid, ())

"""
A thread that finds the event loop locked goes to sleep, and counts on the lock's owner to serve its timers
later. So one that may have been that owner calls this before it leaves for Python.
"""
function hand_over_events()
    is_awaited = ccall(:uv_loop_alive, Cint, (Ptr{Cvoid},), Base.eventloop()) != 0
    return is_awaited ? ccall(:jl_wakeup_thread, Cvoid, (Int16,), -1) : nothing
end

"""
A minor collection, after which Julia spreads a full one over the next two, as it does near its heap's
size hint. `GC.gc(true)` marks twice in a row, which would make the running step's results old.
"""
function begin_renewal()
    hint = @ccall jl_gc_get_max_memory()::UInt64
    @ccall jl_gc_set_max_memory(1::UInt64)::Cvoid
    try
        GC.gc(false)
    finally
        @ccall jl_gc_set_max_memory(hint::UInt64)::Cvoid
    end
end

thread_word(i::Int) = unsafe_load(Ptr{Cint}(Core.getptls()) + 4i, :monotonic)

const HOLD_COUNT = Ref(0) # the word of a thread's state that `disable_sigint` counts in
const AFTER_COLLECTION = Ref{Any}(nothing)

function collected(::Cint)
    thread_word(HOLD_COUNT[]) == 0 && !in_finalizer() || return nothing
    Base.invokelatest(AFTER_COLLECTION[])
    return nothing
end

"Call `f()` after each collection, past the finalizers, wherever Julia could throw Ctrl-C. It may throw."
function after_collections(f)
    held(i) = disable_sigint(() -> thread_word(i))
    counts(i) = thread_word(i) + 1 == held(i) == thread_word(i) + 1
    # It is word 746 in Julia 1.10, and 976 in 1.12.
    HOLD_COUNT[] = first(Iterators.filter(counts, 0:1023))
    AFTER_COLLECTION[] = f
    callback = @cfunction(collected, Cvoid, (Cint,))
    disable_sigint(() -> ccall(callback, Cvoid, (Cint,), 0)) # compiles it now
    return ccall(:jl_gc_set_cb_post_gc, Cvoid, (Ptr{Cvoid}, Cint), callback, 1)
end

function crc32c(address::UInt, nbytes::Int)
    return @ccall jl_crc32c(
        0::UInt32,
        Ptr{UInt8}(address)::Ptr{UInt8},
        nbytes::Csize_t,
    )::UInt32
end

end
