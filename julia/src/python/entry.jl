# The way in from Python: two C functions, the same under every host and on every thread.

"What `bootstrap.jl` gives Python to call. Returns `nothing`, or why the halves cannot meet."
function serve_python(library::Ptr{Cvoid})
    try
        offer_python(library)
        connect_halves()
        return nothing
    catch err
        return err isa SetupError ? err.msg : sprint(showerror, err, catch_backtrace())
    end
end

call_entry(::PyPtr, args::PyPtr) = answer_python(call_julia_value, args)
request_entry(::PyPtr, args::PyPtr) = answer_python(serve_request, args)

function entry_points()
    call = @cfunction(call_entry, PyPtr, (PyPtr, PyPtr))
    request = @cfunction(request_entry, PyPtr, (PyPtr, PyPtr))
    return (
        Object(checked(CPython.new_function(:julia_call, call))),
        Object(checked(CPython.new_function(:julia_request, request))),
    )
end

"Run `handler(state, args)`. No Julia exception may unwind through Python's frames."
function answer_python(handler::F, args::PyPtr) where {F}
    try
        return visiting(state -> Base.invokelatest(handler, state, args)::PyPtr)
    catch err
        return raise(for_python(err, catch_backtrace()))
    end
end

"""
Handle `julia_call(token, args, kwargs)`.

The arguments have a scope of their own, which only `keep` leaves. What the function makes is in
an inner scope, which it can also leave inside an opaque result, such as a closure.
"""
function call_julia_value(state::TaskState, request::PyPtr)
    drain!()
    pulse(AT_CALL)
    fence(julia_waits)
    given = lent_value(as_int(item(request, 1))::Int)
    body = arguments = open_scope(state)
    try
        f, receive = given isa TakesObjects ? (given.f, given) : (given, as_argument)
        args = map_items(receive, item(request, 2))::Vector{Any}
        kwargs = CPython.PyDict_Size(item(request, 3)) == 0 ?
            () :
            map_pairs(Symbol ∘ as_string, receive, item(request, 3))
        body = open_scope(state)
        result = run_for_python(state, f, args, kwargs)
        result === nothing && return incref(py.None)
        opaque = Any[]
        reply = Base.invokelatest(to_python, result, Outbound(true; opaque))::PyPtr
        isempty(opaque) || leaving(body, opaque)
        return reply
    catch err
        throw(for_python(err, catch_backtrace())) # while what it mentions is still live
    finally
        close_scope(body; into = nearest_open(arguments.parent::Scope))
        close_scope(arguments)
        before_return()
    end
end

before_return() = (fence(python_waits); deliver_quietly())

"Handle `julia_request(name, *args)`."
function serve_request(::TaskState, request::PyPtr)
    name, args... = map_items(as_result, request)
    Symbol(name) in JULIA_SERVES || throw(SetupError("`$name` is not in the contract."))
    name == "holdings" || drain!()
    fence(julia_waits)
    try
        result = getglobal(@__MODULE__, Symbol(name))(args...)
        return Base.invokelatest(to_python, result, Outbound(true))::PyPtr
    catch err
        throw(for_python(err, catch_backtrace()))
    finally
        before_return()
    end
end

"""
A Julia function that Python calls with its own objects, each passed through `wrap`. A loss must
get its batch that way: handles would carry neither the device nor the graph.
"""
struct TakesObjects
    f::Any
    wrap::Any
end

function (given::TakesObjects)(ptr::PyPtr)
    value = as_result(ptr)
    return value isa Object ? given.wrap(value) : value
end

"Functions that give the Julia value in another package's Python wrapper, or `nothing`."
const UNWRAPPERS = Function[]

"The Julia value that Python passed as `what`, whether it came from `seval` or from juliacall."
function julia_value(@nospecialize(value), what::String)
    value isa Object || return value
    found = filter!(!isnothing, Any[unwrap(value) for unwrap in UNWRAPPERS])
    release!(value)
    isempty(found) || return first(found)
    throw(ArgumentError(
        "$what is a Python object. Make a Julia one with `pybridge.seval`.",
    ))
end

function in_main(f, args...)
    isdefined(Main, :PyBridge) || Core.eval(Main, :(const PyBridge = $(@__MODULE__)))
    Core.eval(Main, :(using .PyBridge))
    return run_for_python(task_state(), f, Any[for_the_loader, Main, args...])
end

evaluate_code(code::String) = in_main(include_string, code, "seval")
evaluate_file(path::String) = in_main(Base.include, path)
describe(@nospecialize(x)) = repr(x; context = :limit => true)
keep_for_python(@nospecialize(x)) = (keep(x); nothing)
