PyBridge.pyimport("sys").path.insert(0, @__DIR__)

const builtins = PyBridge.pyimport("builtins")
const torch = PyBridge.pyimport("torch")
const numpy = PyBridge.pyimport("numpy")
const fixtures = PyBridge.pyimport("fixtures")
const NAMESPACE = builtins.dict(builtins.vars(fixtures))

"Run Python statements, in a namespace that all tests share."
pyrun(code::String) = builtins.exec(code, NAMESPACE)

"The value of a Python expression, as an `Object` or a plain value."
pyvalue(code::String) = builtins.eval(code, NAMESPACE)

"Bind a Python name."
pybind(name::String, value) = @scope NAMESPACE.__setitem__(name, value)

"Borrow the value of a Python expression, leaving no other reference in Julia."
function borrow_python(code::String)
    WITH_PYTHONCALL || return @scope borrow(pyvalue(code))
    tensor = @scope begin
        value = pyvalue(code)
        value isa Object ? Py(value) : PythonCall.pynew(Py(value)) # `Py(nothing)` is shared
    end
    try
        return borrow(tensor)
    finally
        PythonCall.pydel!(tensor)
    end
end

function collect_both()
    for _ in 1:3
        GC.gc()
        PyBridge.stats()
        @scope PyBridge.pyimport("gc").collect()
    end
    return nothing
end

"Allocate on both sides, so that freed memory would be overwritten."
function churn(length::Int)
    pyrun("[torch.full(($length,), -1.0) for _ in range(200)]")
    return sum(sum, [fill(-1.0f0, length) for _ in 1:200])
end

"What torch or NumPy itself lists as the elements of a Python expression, in Julia's order."
function listed(code::String)
    return @scope begin
        size = reverse(convert(Tuple, pyvalue("($code).shape")))
        reshape(convert(Vector{Any}, pyvalue("($code).reshape(-1).tolist()")), size)
    end
end

isreleased(h) = try
    first(h)
    false
catch err
    err isa ReleasedError || rethrow()
    true
end
