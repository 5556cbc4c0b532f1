# The way in from Python: two C functions, the same under every host. Python's side has checked
# the thread before it calls either.

"What `bootstrap.jl` gives Python to call. Returns `nothing`, or why the halves cannot meet."
function serve_python(library::Ptr{Cvoid})
    try
        offer_python(library)
        enter_python()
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

"Run `handler(args)`. No Julia exception may unwind through Python's frames."
function answer_python(handler, args::PyPtr)
    try
        attach_on_owner()
        return Base.invokelatest(handler, args)::PyPtr
    catch err
        return raise(for_python(err, catch_backtrace()))
    end
end

# The frame at which a stack shown in Python is cut.
@noinline function run_for_python(@nospecialize(f), args::Vector{Any}, kwargs::Vector{Any})
    return isempty(kwargs) ? f(args...) : f(args...; kwargs...)
end

"""
Handle `julia_call(token, args, kwargs)`.

The arguments have a scope of their own, which only `keep` leaves. What the function makes is in
an inner scope, which it can also leave inside an opaque result, such as a closure.
"""
function call_julia_value(request::PyPtr)
    enter_bridge()
    fence(julia_waits)
    given = lent_value(as_int(item(request, 1))::Int)
    arguments = open_scope()
    body = arguments
    try
        f, receive = unwrapped(given)
        args = map_items(receive, item(request, 2))::Vector{Any}
        kwargs = CPython.PyDict_Size(item(request, 3)) == 0 ?
            Any[] :
            map_pairs(Symbol ∘ as_string, receive, item(request, 3))
        body = open_scope()
        result = interruptible(() -> run_for_python(f, args, kwargs))
        opaque = Any[]
        reply = Base.invokelatest(to_python, result, Outbound(true, opaque))::PyPtr
        isempty(opaque) || leaving(body, opaque)
        return reply
    catch err
        throw(for_python(err, catch_backtrace())) # while what it mentions is still live
    finally
        close_scope(body; into = nearest_open(arguments.parent::Scope))
        close_scope(arguments)
        fence(python_waits)
    end
end

"The function to call, and how it receives each argument."
unwrapped(@nospecialize(f)) = f, as_argument
unwrapped(given::TakesObjects) = given.f, ptr -> receive_object(given.wrap, ptr)

function receive_object(@nospecialize(wrap), ptr::PyPtr)
    value = as_result(ptr)
    return value isa Object ? wrap(value) : value
end

"Functions that give the Julia value in another package's Python wrapper, or `nothing`."
const UNWRAPPERS = Function[]

"The Julia value that Python passed as `what`, whether it came from `seval` or from juliacall."
function julia_value(@nospecialize(value), what::String)
    value isa Object || return value
    found = Any[unwrap(value) for unwrap in UNWRAPPERS]
    release!(value)
    filter!(!isnothing, found)
    isempty(found) || return first(found)
    throw(ArgumentError(
        "$what is a Python object. Make a Julia one with `pybridge.seval`.",
    ))
end

function use_in_main()
    isdefined(Main, :PyBridge) || Core.eval(Main, :(const PyBridge = $(@__MODULE__)))
    return Core.eval(Main, :(using .PyBridge))
end

function evaluate_code(code::String)
    use_in_main()
    return interruptible(() -> include_string(Main, code, "seval"))
end

function evaluate_file(path::String)
    use_in_main()
    return interruptible(() -> Base.include(Main, path))
end

describe(@nospecialize(x)) = repr(x; context = :limit => true)

"What Python may ask for by name. None is scoped, so that top-level definitions last."
requests() = (;
    seval = evaluate_code,
    include = evaluate_file,
    repr = describe,
    keep = x -> (keep(x); nothing),
    close,
    open_scope,
    close_scope,
    stats,
    climb,
    release = release!,
    holdings,
    collections,
    trace = trace!,
    add_to_load_path = project -> (push!(LOAD_PATH, project); nothing),
    shared_device,
    frozen_range,
    loss_for_python,
    update_rule,
    forward_for_torch,
)

"Handle `julia_request(name, *args)`."
function serve_request(request::PyPtr)
    name, args... = map_items(as_result, request)
    name == "holdings" || drain!()
    result = run_for_python(getfield(requests(), Symbol(name::String)), args, Any[])
    return Base.invokelatest(to_python, result, Outbound(true))::PyPtr
end
