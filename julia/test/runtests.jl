# Needs a Python with torch, NumPy and pybridge-jl: see PYBRIDGE_PYTHON.
# With the argument `pythoncall`, that package hosts Python and makes the test tensors.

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

@testset "PyBridge" begin
    include("borrow.jl")
    include("lend.jl")
    include("handle.jl")
    include("lifetime.jl")
    include("scope.jl")
    include("object.jl")
    include("objective.jl")
    include("line_search.jl")
    include("device.jl")
    include("governor.jl")
    WITH_PYTHONCALL && include("pythoncall.jl")
    @testset "nothing is left" begin
        collect_both()
        @test (PyBridge.stats().borrowed, PyBridge.stats().lent) == (0, 0)
    end
end
