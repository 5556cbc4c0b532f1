# Krylov.jl and KrylovKit, unmodified, on the operators of a model on the device that the argument names.

using Krylov: Krylov
using KrylovKit: KrylovKit
using LinearAlgebra
using PyBridge
using PyBridge: TorchArray
using Test

const DEVICE = only(ARGS)
const torch = PyBridge.pyimport("torch")

predict(model, x) = model(x)
criterion(y, x) = y.sub(1).cosh().sum()
loss(model, x) = criterion(model(x), x).add(model.get_parameter("0.weight").square().sum())

@testset "Krylov solvers, on_device = $on_device" for on_device in (false, true)
    torch.manual_seed(0)
    (; Linear, Sequential, Tanh) = torch.nn
    model = Sequential(Linear(2, 2), Tanh(), Linear(2, 1)).double().to(DEVICE)
    x = torch.randn(40, 2).double().mul(3).to(DEVICE)
    obj = Objective(model, loss; on_device)
    obj(x)
    g, kind = obj.gradient, on_device ? TorchArray : Vector
    H, J = PyBridge.hessian(obj, x), PyBridge.jacobian(obj, predict, x)
    G = PyBridge.gauss_newton(obj, predict, criterion, x)
    before = Array(g)
    is(found, expected) = found isa kind && isapprox(Array(found), expected; rtol = 1.0e-6)
    tight = (; atol = 1.0e-14, rtol = 1.0e-13, itmax = 200)

    @testset "Krylov.jl" begin
        jacobi = Diagonal(copyto!(similar(g), diag(Matrix(G))))
        @test is(first(Krylov.cg(G, g; tight...)), Matrix(G) \ before)
        @test is(first(Krylov.cg(G, g; M = inv(jacobi), tight...)), Matrix(G) \ before)
        @test is(
            first(Krylov.cg(G, g; M = jacobi, ldiv = true, tight...)),
            Matrix(G) \ before,
        )
        @test is(first(Krylov.cg(G, g, copy(g); tight...)), Matrix(G) \ before)
        @test norm(first(Krylov.cg(H, g; radius = 0.01))) ≈ 0.01
        @test is(first(Krylov.minres(H, g; λ = 2.0, tight...)), (Matrix(H) + 2I) \ before)
        @testset "$solver" for solver in (:minres_qlp, :symmlq, :gmres, :bicgstab, :qmr)
            @test is(first(getfield(Krylov, solver)(H, g; tight...)), Matrix(H) \ before)
        end
        damped = [Matrix(J); 0.5I] \ [Array(J.value); zero(before)]
        @test is(
            first(Krylov.lsmr(
                J,
                J.value;
                λ = 0.5,
                axtol = 1.0e-14,
                btol = 1.0e-14,
                etol = 1.0e-14,
            )),
            damped,
        )
        @test is(first(Krylov.cgls(J, J.value; λ = 0.25, tight...)), damped)
    end

    @testset "KrylovKit" begin
        spectrum = eigen(Symmetric(Matrix(H)); sortby = -)
        # With a basis smaller than the space, it restarts.
        for options in ((; issymmetric = true), (; issymmetric = true, krylovdim = 5))
            values, vectors = KrylovKit.eigsolve(H, g, 2, :LR; options...)
            @test values[1:2] ≈ spectrum.values[1:2]
            @test vectors[1] isa kind
            @test abs(dot(Array(vectors[1]), spectrum.vectors[:, 1])) ≈ 1
        end
        @test first(KrylovKit.eigsolve(H, g, 1, :LR))[1] ≈ spectrum.values[1]
        @test is(first(KrylovKit.linsolve(H, g; rtol = 1.0e-12)), Matrix(H) \ before)
        options = (; issymmetric = true, isposdef = true, rtol = 1.0e-12)
        @test is(
            first(KrylovKit.linsolve(G, g, zero(g), 2, 1; options...)),
            (2I + Matrix(G)) \ before,
        )
        @test first(KrylovKit.svdsolve(J, J.value))[1] ≈ opnorm(Matrix(J))
    end

    @test Array(g) == before
    close(obj)
end
