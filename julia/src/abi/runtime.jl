# fatou-ignore-file discouraged-function: this file owns a C ABI

"The parts of Julia's own C runtime that sharing a thread with Python takes."
module Runtime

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
    thread_word(HOLD_COUNT[]) == 0 && !GC.in_finalizer() || return nothing
    Base.invokelatest(AFTER_COLLECTION[])
    return nothing
end

"Call `f()` after each collection, past the finalizers, wherever Julia could throw Ctrl-C. It may throw."
function after_collections(f)
    held(i) = disable_sigint(() -> thread_word(i))
    counts(i) = thread_word(i) + 1 == held(i) == thread_word(i) + 1
    HOLD_COUNT[] = first(Iterators.filter(counts, Iterators.countfrom(0)))
    AFTER_COLLECTION[] = f
    callback = @cfunction(collected, Cvoid, (Cint,))
    disable_sigint(() -> ccall(callback, Cvoid, (Cint,), 0)) # compiles it now
    return ccall(:jl_gc_set_cb_post_gc, Cvoid, (Ptr{Cvoid}, Cint), callback, 1)
end

# Julia's threads meet for a collection by touching a protected page, so Julia needs SIGSEGV. This
# handler takes what may be Julia's: a touch of a protected page on one of its threads, or any fault
# beneath a Julia frame. For the rest it puts back the process's own action, which then meets the same
# fault. Its table is Julia's handler, `jl_get_pgcstack`, `sigaction`, `raise`, and that action.
const FAULT_IR = """
@pybridge_fault_table = internal global [36 x i64] zeroinitializer

define internal i64 @pybridge_fault_entry(i64 %index) {
  %place = getelementptr [36 x i64], [36 x i64]* @pybridge_fault_table, i64 0, i64 %index
  %entry = load volatile i64, i64* %place
  ret i64 %entry
}

define internal void @pybridge_fault(i32 %signal, i32* %info, i8* %context) {
  %code_place = getelementptr i32, i32* %info, i64 2
  %code = load i32, i32* %code_place
  %getter = call i64 @pybridge_fault_entry(i64 1)
  %get_frames = inttoptr i64 %getter to i64* ()*
  %frames = call i64* %get_frames()
  %unknown = icmp eq i64* %frames, null
  br i1 %unknown, label %other, label %known
known:
  %frame = load i64, i64* %frames
  %beneath = icmp ne i64 %frame, 0
  %protected = icmp eq i32 %code, 2
  %is_julias = or i1 %beneath, %protected
  br i1 %is_julias, label %julia, label %other
julia:
  %julias = call i64 @pybridge_fault_entry(i64 0)
  %handle = inttoptr i64 %julias to void (i32, i32*, i8*)*
  call void %handle(i32 %signal, i32* %info, i8* %context)
  ret void
other:
  %action = getelementptr [36 x i64], [36 x i64]* @pybridge_fault_table, i64 0, i64 4
  %setter = call i64 @pybridge_fault_entry(i64 2)
  %set_action = inttoptr i64 %setter to i32 (i32, i64*, i8*)*
  %set = call i32 %set_action(i32 %signal, i64* %action, i8* null)
  %raiser = call i64 @pybridge_fault_entry(i64 3)
  %raise = inttoptr i64 %raiser to i32 (i32)*
  %raised = call i32 %raise(i32 %signal)
  ret void
}

define i64 @pybridge_fault_address(i64 %of_table) {
  %handler = ptrtoint void (i32, i32*, i8*)* @pybridge_fault to i64
  %table = ptrtoint [36 x i64]* @pybridge_fault_table to i64
  %is_handler = icmp eq i64 %of_table, 0
  %address = select i1 %is_handler, i64 %handler, i64 %table
  ret i64 %address
}
"""

"The address of that handler, or with 1, of its table, which `python/process.py` fills."
@noinline function fault_address(of_table::Int)
    return Base.llvmcall((FAULT_IR, "pybridge_fault_address"), Int, Tuple{Int}, of_table)
end

end
