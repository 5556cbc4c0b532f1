# Needs a Python with torch, NumPy and pybridge-jl: see PYBRIDGE_PYTHON.
# With the argument `pythoncall`, that package hosts Python and makes the test tensors.
# With `lifetime` it runs only lifetime.jl, and with `rest` all but that.

const WITH_PYTHONCALL = "pythoncall" in ARGS

WITH_PYTHONCALL && @eval using PythonCall
using LinearAlgebra
using PyBridge
using PyBridge: ExchangeError, Object, PythonError, ReadOnlyError, ReleasedError
using PyBridge: StridedHandle, TensorHandle
using Random
using Serialization
using Test

include("helpers.jl")

# What has been imported is never garbage, and walking it is most of the cost of a collection.
PyBridge.pyimport("gc").freeze()

wanted(file) = (file == "lifetime.jl" ? "rest" : "lifetime") ∉ ARGS

@testset "PyBridge" begin
    files = [
        "borrow.jl",
        "lend.jl",
        "handle.jl",
        "lifetime.jl",
        "scope.jl",
        "object.jl",
        "objective.jl",
        "line_search.jl",
        "operators.jl",
        "loop.jl",
        "device.jl",
        "governor.jl",
    ]
    WITH_PYTHONCALL && push!(files, "pythoncall.jl")
    foreach(include, filter(wanted, files))
    @testset "nothing is left" begin
        collect_both()
        @test (PyBridge.stats().borrowed, PyBridge.stats().lent) == (0, 0)
    end
end
