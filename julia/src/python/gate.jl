# The one way between the languages: `cross` into Python, and `visiting` from it. The gate owns the
# GIL, the order of tasks, the stack's limit, Ctrl-C, the queued releases and writes, and the stream fences.
#
# Julia throws Ctrl-C at any safepoint, and the likeliest is the first after a long Python call, when
# the result has no owner yet. So interrupts are held back inside the gate.

const MAX_DEPTH = 500
const PATIENCE = 100_000_000 # nanoseconds

"Julia code that runs on top of Python's frames, or that has let the GIL go."
mutable struct Visit
    const task::Task
    const below::Union{Nothing, Visit}
    const depth::Int
    const subject::Any # what its task had called Python about
    patience::Int      # how much longer it may keep other tasks out
end

"Python's frames are one stack for a thread, so visits must end in order, whichever task made them."
mutable struct Lane
    top::Union{Nothing, Visit}
    const adopted::Bool # whether Python made the thread
    backlog::Any        # if writes are waiting, what to call to land them
end

const LANES = (lock = Threads.SpinLock(), by_thread = Dict{Int, Lane}())

const VISITED_LANES = Threads.Atomic{Int}(0)

function before_leaving(lane::Lane)
    return VISITED_LANES[] > (lane.top !== nothing) ? Runtime.hand_over_events() : nothing
end

function this_lane()
    new_lane() = Lane(nothing, Threads.threadpool() === :foreign, nothing)
    return @lock LANES.lock get!(new_lane, LANES.by_thread, Threads.threadid())
end

Base.@kwdef mutable struct TaskState
    scope::Scope = UNSCOPED
    lane::Union{Nothing, Lane} = nothing # from the task's first crossing
    stack_floor::UInt = 0
    inside::Bool = false # whether it is doing the bridge's work, and not the user's
    subject::Any = nothing
    next_hearing::UInt64 = 0
end

task_state() = get!(TaskState, task_local_storage(), :PyBridge)::TaskState

has_gil() = CPython.PyGILState_Check() == 1

"Whether Python runs, and this task's thread holds the GIL or has only lent it out."
can_enter() = PYTHON.running && (has_gil() || is_visited(task_state().lane))

is_visited(lane) = lane !== nothing && lane.top !== nothing

@noinline function throw_not_owner()
    is_daemon = PYTHON.finished && this_lane().adopted && is_visited(this_lane())
    while is_daemon
        # it ends with the process
        CPython.Py_IsInitialized() != 0 && has_gil() && CPython.PyEval_SaveThread()
        Runtime.sleep_outside()
    end
    PYTHON.finished && throw(SetupError("Python has shut down. Call it before the exit."))
    throw(ThreadError(
        "Python can be entered only from the thread that started it, or from one that it has " *
            "called Julia on. Borrow and call there; other tasks may read and write the handles.",
    ))
end

@inline lane_of(state::TaskState) = @something state.lane join_lane!(state)

@noinline function join_lane!(state::TaskState)
    PYTHON.running || PYTHON.finished || attach()
    PYTHON.running && (has_gil() || is_visited(this_lane())) || throw_not_owner()
    current_task().sticky = true # its scopes must end on this thread
    state.stack_floor = Runtime.stack_floor()
    return state.lane = this_lane()
end

function check_stack(state::TaskState)
    Runtime.stack_pointer() < state.stack_floor && throw(StackOverflowError())
    return nothing
end

"Return `f()`, which may use Python's C API. It never waits for a task, so it suits releases."
@inline function guarded(f::F, state::TaskState = task_state()) where {F}
    lane = lane_of(state)
    held = PYTHON.running && has_gil()
    held || PYTHON.running && lane.top !== nothing || throw_not_owner()
    inside = state.inside
    inside || sigatomic_begin()
    held && inside || before_leaving(lane)
    gil = held ? Cint(0) : CPython.PyGILState_Ensure()
    state.inside = true
    try
        return f()
    finally
        state.inside = inside
        held || CPython.PyGILState_Release(gil)
        inside || sigatomic_end()
    end
end

"""
Return `f()`, a call into Python, in this task's turn. Two tasks are never in calls about one `subject`.
Unless it is `quiet`, it first finishes the queued releases and checks the pressure. Writes that
wait are landed first, unless the caller sees to the `landing` itself. A call that is the bridge's `own`
runs none of the user's code, so Python need not be told of Julia's writes yet.
"""
@inline function cross(
    f::F;
    subject = nothing,
    quiet = false,
    landing = false,
    own = landing,
) where {F}
    state = task_state()
    lane = lane_of(state)
    check_stack(state)
    lane.top === nothing || wait_turn(lane, subject)
    lane.backlog === nothing || landing || state.inside || lane.backlog()
    tidies, is_users = !(quiet | state.inside), !(own | state.inside)
    return guarded(state) do
        tidies && (drain!(); pulse(AT_CALL))
        is_users && before_python()
        fence(python_waits)
        outer, state.subject = state.subject, subject
        try
            f()
        finally
            state.subject = outer
            PYTHON_RUNS[] += is_users
            fence(julia_waits)
        end
    end
end

# A task whose call into Python has called back into Julia keeps the others out, or they would run
# under its `no_grad` or autocast. But it may be waiting for one of them, so if it stays idle they go
# in on top of it.
function wait_turn(lane::Lane, @nospecialize(subject))
    while (visit = lane.top) !== nothing && visit.task !== current_task()
        waits_for(visit.task, current_task()) && (visit.patience = 0)
        in_finalizer() && break
        visit.patience > 0 || subject !== nothing && is_about(visit, subject) || break
        began = time_ns()
        yield()
        visit.patience -= min(Int(time_ns() - began), 100_000) # more is another task's work
    end
    return nothing
end

function is_about(visit::Visit, @nospecialize(subject))
    return visit.subject === subject ||
        visit.below !== nothing && is_about(visit.below, subject)
end

"Return `f(state)`, for Python, or else with the GIL `unlocked`. The caller holds the GIL."
@inline function visiting(f::F, unlocked::Bool = false) where {F}
    state = task_state()
    lane, inside = lane_of(state), state.inside
    inside || sigatomic_begin()
    below = lane.top
    depth = below === nothing ? 1 : below.depth + 1
    patience = inside && !unlocked ? PATIENCE : 0
    visit = Visit(current_task(), below, depth, state.subject, patience)
    adopted = below === nothing && lane.adopted
    adopted && Runtime.enter_threaded_region()
    below === nothing && Threads.atomic_add!(VISITED_LANES, 1)
    lane.top, state.inside = visit, true
    thread = unlocked ? CPython.PyEval_SaveThread() : C_NULL
    try
        depth > MAX_DEPTH && throw(StackOverflowError())
        check_stack(state)
        return f(state)
    finally
        while lane.top !== visit
            yield()
        end
        before_leaving(lane)
        unlocked && CPython.PyEval_RestoreThread(thread)
        below === nothing && Threads.atomic_sub!(VISITED_LANES, 1)
        lane.top, state.inside = below, inside
        adopted && Runtime.exit_threaded_region()
        inside || sigatomic_end()
    end
end

# The frame at which a stack shown in Python is cut.
"Return `f(args...; kwargs...)`, a user's function in a visit, which Ctrl-C must be able to stop."
@noinline function run_for_python(state::TaskState, @nospecialize(f), args, kwargs = ())
    state.inside = false
    PYTHON_RUNS[] += 1
    try
        sigatomic_end()
        result = isempty(kwargs) ? f(args...) : f(args...; kwargs...)
        sigatomic_begin()
        return result
    finally
        state.inside = true
        before_python()
    end
end

"After a collection, run Python's signal handlers if Python is waiting for this task."
function hear_signals()
    state = current_task().storage === nothing ? nothing : task_state()
    visit = state === nothing || state.lane === nothing ? nothing : state.lane.top
    visit !== nothing && visit.task === current_task() && PYTHON.running || return nothing
    time_ns() < state.next_hearing && return nothing
    state.next_hearing = time_ns() + 50_000_000 # under `nogil`, each is a wait for the GIL
    try
        guarded(() -> checked(CPython.PyErr_CheckSignals()), state)
    catch err
        # The compiler would swallow it, and a package would be left half loaded.
        fragile(frame) = frame.func in (:typeinf_ext_toplevel, :require)
        err isa InterruptException && any(fragile, stacktrace()) || rethrow()
        CPython.PyErr_SetInterrupt()
    end
    return nothing
end
