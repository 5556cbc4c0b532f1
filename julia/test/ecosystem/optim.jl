using Optim, Optimisers, PyBridge, Random, Test

const WITH_PYTHONCALL = false
const NLSolversBase = Optim.NLSolversBase

include("../helpers.jl")

@testset "Optim and Optimisers" begin
    @testset "L-BFGS solves Rosenbrock's function in $n dimensions" for n in (2, 10)
        obj = Objective(fixtures.rosenbrock_model(n), fixtures.rosenbrock)
        result = optimize(
            NLSolversBase.only_fg!(PyBridge.fg!(obj)),
            copy(obj.parameters),
            LBFGS(),
        )
        @test maximum(abs, Optim.minimizer(result) .- 1) < 1.0e-6
    end

    methods = (LBFGS, BFGS, ConjugateGradient, GradientDescent, Optim.Adam, NelderMead)
    @testset "$method starts from the parameters as from a copy" for method in (
            methods...,
            Optim.KrylovTrustRegion,
        )
        found = map((copy, identity)) do start_of
            obj = Objective(fixtures.rosenbrock_model(2), fixtures.rosenbrock)
            fg = PyBridge.fg!(obj)
            problem = method in methods ?
                NLSolversBase.only_fg!(fg) :
                NLSolversBase.only_fghvp!(fg)
            options = Optim.Options(iterations = 20)
            result = optimize(problem, start_of(obj.parameters), method(), options)
            close(obj)
            Array(Optim.minimizer(result))
        end
        @test found[1] == found[2]
    end

    @testset "finite differences and bounds start from the parameters as from a copy" begin
        for call in (
                (f, x) -> optimize(f, x),
                (f, x) -> optimize(f, x, Newton(), Optim.Options(iterations = 3)),
                (f, x) -> optimize(f, x, LBFGS(); inplace = true),
                (f, x) -> optimize(f, [-2.0, -2.0], [0.5, 2.0], x, Fminbox()),
                (f, x) -> optimize(f, -2, 2, x),
            )
            found = map((copy, identity)) do start_of
                obj = Objective(fixtures.rosenbrock_model(2), fixtures.rosenbrock)
                fg = PyBridge.fg!(obj)
                Optim.minimizer(call(x -> fg(0.0, nothing, x), start_of(obj.parameters)))
            end
            @test found[1] == found[2]
        end
    end

    @testset "a strided tensor is a start, and stays as it was" begin
        start = borrow(pyvalue("torch.zeros(6, dtype=torch.float64)[::2]"))
        result = optimize(x -> sum(abs2, x .- (1:3)), start, ConjugateGradient())
        @test Optim.minimizer(result) ≈ 1:3
        @test iszero(start)
    end

    @testset "a Newton-Krylov method solves it with Hessian-vector products" begin
        obj = Objective(fixtures.rosenbrock_model(2), fixtures.rosenbrock)
        problem = NLSolversBase.only_fghvp!(PyBridge.fg!(obj))
        result = optimize(problem, copy(obj.parameters), Optim.KrylovTrustRegion())
        @test maximum(abs, Optim.minimizer(result) .- 1) < 1.0e-6
    end

    x = randn(Xoshiro(1), Float32, 2, 32)
    y = Float32[2 -3] * x .+ 0.5f0

    @testset "Float64 vectors over a Float32 model converge" begin
        obj = Objective(fixtures.linear_model(), fixtures.squared_error)
        problem = NLSolversBase.only_fg!(PyBridge.fg!(obj, x, y))
        result = optimize(problem, Float64.(obj.parameters), LBFGS())
        @test Optim.minimizer(result) isa Vector{Float64}
        @test Optim.minimizer(result) ≈ [2, -3, 0.5] atol = 1.0e-5
    end

    @testset "a line search descends despite dropout and batch norm" begin
        obj = Objective(fixtures.noisy_model(), fixtures.squared_error)
        fg, start = PyBridge.fg!(obj, x, y), Float64.(obj.parameters)
        result = optimize(
            NLSolversBase.only_fg!(fg),
            start,
            LBFGS(),
            Optim.Options(iterations = 50),
        )
        @test Optim.minimum(result) < fg(0.0, nothing, start) / 50
        @test Optim.minimum(result) == fg(0.0, nothing, Optim.minimizer(result))
    end

    @testset "L-BFGS over many batches" begin
        obj = Objective(fixtures.linear_model(), fixtures.squared_error)
        batches = [(x[:, part], y[:, part]) for part in (1:8, 9:32)]
        problem = NLSolversBase.only_fg!(PyBridge.fg!(obj; batches))
        result = optimize(problem, Float64.(obj.parameters), LBFGS())
        @test Optim.minimizer(result) ≈ [2, -3, 0.5] atol = 1.0e-5
    end

    @testset "update! writes through $name" for (name, parts) in (
            "named parts" => obj -> (obj.named_parameters, obj.named_gradients),
            "views" =>
                obj -> map(
                    v -> (view(v, 1:2), view(v, 3:3)),
                    (obj.parameters, obj.gradient),
                ),
            "a reshaped view" =>
                obj -> map(
                    v -> reshape(view(v, 1:3), 1, 3),
                    (obj.parameters, obj.gradient),
                ),
        )
        obj = Objective(fixtures.linear_model(), fixtures.squared_error)
        weights, gradients = parts(obj)
        obj(x, y)
        Optimisers.update!(Optimisers.setup(Descent(0.5f0), weights), weights, gradients)
        @test obj.parameters == [1, 2, 3] - obj.gradient / 2
    end

    @testset "a named state can be adjusted, frozen and given other rules" begin
        obj = Objective(
            fixtures.linear_model(),
            model -> model.weight.sum().add(model.bias.sum()),
        )
        obj()
        state = Optimisers.setup(Descent(9.0), obj.named_parameters)
        step!() = Optimisers.update!(state, obj.named_parameters, obj.named_gradients)
        Optimisers.adjust!(state, 1.0)
        Optimisers.adjust!(state["bias"]; eta = 2.0)
        @test step!() === (state, obj.named_parameters)
        @test obj.parameters == [0, 1, 1]
        Optimisers.freeze!(state)
        step!()
        Optimisers.thaw!(state)
        state = Optimisers.adjust(state; eta = 3.0)
        state["bias"] = Optimisers.setup(Descent(5.0), obj.named_parameters["bias"])
        step!()
        @test obj.parameters == [-3, -2, -4]
        _, copies = Optimisers.update(state, obj.named_parameters, obj.named_gradients)
        @test (copies["bias"], obj.parameters[3]) == ([-9], -4)
    end

    @testset "Adam tracks torch's, and the model's own weights change" begin
        model, reference = fixtures.linear_model(), fixtures.linear_model()
        obj = Objective(model, fixtures.squared_error)
        state = Optimisers.setup(Optimisers.Adam(0.01), obj.parameters)
        adam = torch.optim.Adam(reference.parameters(); lr = 0.01)
        @scope for _ in 1:200
            obj(x, y)
            Optimisers.update!(state, obj.parameters, obj.gradient)
            adam.zero_grad()
            fixtures.squared_error(reference, x, y).backward()
            adam.step()
        end
        @test borrow(model.weight) ≈ borrow(reference.weight) rtol = 1.0e-4
        @test sum(abs, borrow(model.weight) .- [1, 2]) > 1
    end
end
