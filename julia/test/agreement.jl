# For the tests of `TorchArray` against `Array`, on the device that the argument names.

using LinearAlgebra
using PyBridge
using PyBridge: TorchArray, postponing
using Random
using Serialization
using Statistics
using Test

const DEVICE = only(ARGS)
const torch = PyBridge.pyimport("torch")

there(A) = TorchArray(lend(copy(A)).to(DEVICE))
home(x) = x isa AbstractArray ? Array(x) : x

"Test that `f` gives the same result, and leaves the same arguments, fused or not, as on `Array`s."
function agrees(@nospecialize(f), arrays...; stays = true, atol = 1.0e-6)
    ours = map(copy, arrays)
    expected = f(ours...)
    near(a, b) = isequal(a, b) ||
        size(a) == size(b) && all(isapprox.(a, b; rtol = 2.0e-5, atol, nans = true))
    for way in (g -> g(), g -> postponing(_ -> g()))
        theirs = map(there, arrays)
        result = way(() -> f(theirs...))
        @test (result isa AbstractArray) == (expected isa AbstractArray)
        @test !stays || !(result isa Array)
        @test eltype(result) == eltype(expected)
        @test near(home(result), expected)
        @test all(map(near, map(home, theirs), ours))
    end
end

"Each line of `block` is a case, as a function of the named arrays."
macro cases(names, options...)
    cases = filter(line -> line isa Expr, last(options).args)
    keywords = [Expr(:kw, x.args...) for x in options[1:(end - 1)]]
    return esc(Expr(
        :block,
        (
            :(@testset $(string(case)) agrees($names -> $case, $names...; $(keywords...)))
            for case in cases
        )...
    ))
end

Random.seed!(1)
const A, B, v, w = randn(Float32, 4, 3),
    randn(Float32, 4, 3),
    randn(Float32, 3),
    randn(Float32, 4)
const odd = Float32[NaN, Inf, -Inf, 0, -0.0, 1, -2.5]
const Z = randn(ComplexF32, 4, 3)
