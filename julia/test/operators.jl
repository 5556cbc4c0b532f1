@testset "curvature" begin
    # Least squares, whose matrices are known: the Jacobian is `x'`, and the Hessian `2x * x'`.
    x = [1.0 2 0 1; 0 1 3 -1; 2 0 1 1]
    predict(model, x) = model(x)
    squares(y, x) = y.square().sum()
    new_objective(; options...) = @scope Objective(
        torch.nn.Linear(3, 1; bias = false).double(),
        (model, x) -> squares(model(x), x);
        options...,
    )

    modes = ((;), (; staged = true), (; on_device = true))
    @testset "as a matrix, with $options" for options in modes
        obj = new_objective(; options...)
        like(values) = copyto!(similar(obj.parameters, size(values)), values)
        @scope for (A, expected) in (
                (PyBridge.hessian(obj, x), 2x * x'),
                (PyBridge.hessian(obj; batches = [(x,), (2x,)], weights = [2, 1]), 4x * x'),
                (PyBridge.gauss_newton(obj, predict, squares, x), 2x * x'),
                (PyBridge.jacobian(obj, predict; batches = [(x,), (2x,)]), [x'; 2x']),
                (PyBridge.jacobian(obj, predict, x; keep_graph = false)', x),
            )
            (m, n), v, u = size(expected), cos.(axes(expected, 2)), sin.(axes(expected, 1))
            @test (size(A), size(A, 1), size(A, 3), eltype(A)) == ((m, n), m, 1, Float64)
            @test Matrix(A) ≈ expected ≈ Matrix(A')'
            @test A * like(v) isa typeof(like(v))
            @test Array(A * like(v)) ≈ Array(A(like(v))) ≈ A * v ≈ expected * v
            @test Array(A' * like(u)) ≈ A(u, Val(true)) ≈ (u' * A)' ≈ expected' * u
            @test A * [v 2v] ≈ expected * [v 2v]
            @test A * (1:n) ≈ A * Float32.(1:n) ≈ expected * (1:n)
            @test Array(mul!(like(u ./ 0), A, like(v), 2, 0)) ≈ 2expected * v
            @test Array(mul!(like(u), A, like(v), 2, 3)) ≈ 2expected * v + 3u
            @test mul!(view(zeros(2, m), 2, :), A, view([v v]', 1, :)) ≈ expected * v
            @test dot(u, A, v) ≈ dot(u, expected, v)
            @test issymmetric(A) == issymmetric(expected)
        end
        close(obj)
    end

    @testset "a product leaves what it was given" begin
        obj = new_objective()
        obj(x)
        w, g = Array(obj.parameters), Array(obj.gradient)
        H, J = PyBridge.hessian(obj, x), PyBridge.jacobian(obj, predict, x)
        @test H * obj.parameters ≈ g
        @test J.value isa Vector{Float64} && J.value ≈ x' * w
        @test 2(J' * J.value) ≈ obj.gradient == g
        @test mul!(obj.gradient, H, obj.gradient) ≈ 2x * x' * g
        same = copy(w)
        @test mul!(same, PyBridge.hessian(obj; batches = [(x,), (x,)]), same) ≈ g
        @test PyBridge.hvp!(similar(w), obj, w; batches = [(x,), (x,)]) ≈ g
        @test PyBridge.evaluate(obj; batches = [(x,), (2x,)]) ≈ 2.5obj(x)
        @test repr(J') == "PyBridge.Operator{Float64}(3×4 transposed Jacobian)"
        close(obj)
    end

    @testset "a function in Julia draws what it drew the first time" begin
        obj = new_objective()
        J = PyBridge.jacobian(obj, model -> model(randn(3, 2)); keep_graph = false)
        before = copy(Random.default_rng())
        @test J * obj.parameters ≈ Matrix(J) * obj.parameters ≈ J.value
        @test Random.default_rng() == before
        close(obj)
    end

    @testset "errors" begin
        obj = new_objective()
        J = PyBridge.jacobian(obj, predict, x)
        @test_throws ["DimensionMismatch", "3 elements, and this has 4"] J * ones(4)
        @test_throws ["DimensionMismatch", "4 elements, and this has 3"] J' * ones(3)
        @test_throws ["DimensionMismatch", "does not fit"] mul!(ones(3), J, ones(3))
        @test_throws "imaginary part apart" J * ones(ComplexF64, 3)
        @test_throws "plain real numbers" J * ["a", "b", "c"]
        @test_throws "cannot be called" PyBridge.jacobian(obj, x)
        @test_throws "one batch, or `batches`" PyBridge.hessian(obj, x; batches = [(x,)])
        obj.parameters[2] += 1
        @test_throws "weights have changed" J * ones(3)
        @test_throws "weights have changed" Matrix(J)
        close(obj)
        @test_throws "Objective is gone" J * ones(3)
        large = Objective(torch.nn.Linear(2000, 2000), model -> model.weight.square().sum())
        @test_throws ["GiB", "iterative solver"] Matrix(PyBridge.hessian(large))
        close(large)
    end

    @testset "its graph goes at release!, or with its scope" begin
        obj = new_objective()
        pyrun(
            """
            import weakref
            def watched(model, x):
                global graph
                y = model(x).tanh()
                graph = weakref.ref(y.untyped_storage())
                return y
            """,
        )
        make() = PyBridge.jacobian(obj, pyvalue("watched"), x)
        has_graph() = pyvalue("graph() is not None")
        GC.enable(false)
        J = make()
        @test has_graph()
        release!(J)
        @test !has_graph()
        @test_throws ReleasedError J * ones(3)
        @test scope(() -> (make() * ones(3); has_graph()))
        @test !has_graph()
        J = @scope make()'
        @test has_graph() && J * ones(4) ≈ Matrix(J) * ones(4)
        GC.enable(true)
        close(obj)
        @test !has_graph()
    end

    @testset "a closure that gives two losses for one point is an error" begin
        own = Xoshiro(1)
        obj = Objective(torch.nn.Linear(3, 1), model -> model(randn(own, Float32, 3)).sum())
        fg, point = PyBridge.fg!(obj), Array(obj.parameters)
        fg(0.0, nothing, point)
        @test_throws ["two losses", "a generator of its own"] fg(0.0, nothing, point)
        close(obj)
    end

    @testset "but the user may change the loss between two evaluations" begin
        scale = Ref(1)
        obj = Objective(torch.nn.Linear(3, 1), model -> model.bias.sum().mul(scale[]))
        fg, point = PyBridge.fg!(obj), ones(Float32, 4)
        @test fg(0.0, nothing, point) == 1
        scale[] = 2
        @test fg(0.0, nothing, point) == 2
        close(obj)
    end
end
