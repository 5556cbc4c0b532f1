@testset "fg!" begin
    x, y = randn(Xoshiro(1), Float32, 2, 16), randn(Xoshiro(2), Float32, 1, 16)

    @testset "one point gives one loss, staged: $staged" for staged in (false, true)
        model, reference = fixtures.noisy_model(), fixtures.noisy_model()
        obj = Objective(model, fixtures.squared_error; staged)
        point = Float64.(obj.parameters)
        @test obj(x, y) != obj(x, y)
        model.load_state_dict(reference.state_dict())

        torch.manual_seed(1)
        expected = fixtures.squared_error(reference, x, y).item()
        next_draw = torch.rand(1).item()

        torch.manual_seed(1)
        fg = PyBridge.fg!(obj, x, y)
        G, again = similar(point), similar(point)
        @test fg(0.0, G, point) == expected
        @test G == obj.gradient
        @test fg(0.0, nothing, point .+ 0.1) != expected
        @test obj.parameters == Float32.(point .+ 0.1)
        @test torch.rand(1).item() == next_draw
        @test fg(0.0, nothing, point) == expected
        @test fg(nothing, again, point) === nothing
        @test again == G
        @test torch.rand(1).item() != next_draw
        @test fg(0.0f0, nothing, point) isa Float32

        # All those evaluations moved the running statistics as one step does.
        for (ours, theirs) in zip(
                convert(Tuple, model.buffers()),
                convert(Tuple, reference.buffers()),
            )
            @test borrow(ours) == borrow(theirs)
        end
        @test PyBridge.fg!(obj, x, y)(0.0, nothing, point) != expected
        close(obj)
        @test_throws "closed" fg(0.0, G, point)
    end

    @testset "the Hessian's product is the derivative of the same gradient" begin
        obj = Objective(fixtures.noisy_model().double(), fixtures.squared_error)
        fg = PyBridge.fg!(obj, Float64.(x), Float64.(y))
        point = copy(obj.parameters)
        v = randn(Xoshiro(3), length(point))
        Hv, above, below = similar(v), similar(v), similar(v)
        fg(nothing, nothing, Hv, point, v)
        fg(nothing, above, point + 1.0e-6 * v)
        fg(nothing, below, point - 1.0e-6 * v)
        @test Hv ≈ (above - below) / 2.0e-6 rtol = 1.0e-6
        @test_throws DimensionMismatch fg(0.0, nothing, point[2:end])
        @test_throws DimensionMismatch fg(0.0, zeros(1), point)
        close(obj)
    end

    @testset "Julia's own draws repeat" begin
        obj = Objective(fixtures.linear_model(), model -> model.weight.sum().mul(rand()))
        fg = PyBridge.fg!(obj)
        @test fg(0.0, nothing, ones(3)) == fg(0.0, nothing, ones(3)) != obj()
        close(obj)
    end
end
