struct ScaledLoss
    factor::Float64
end

(loss::ScaledLoss)(model, x::Object) = model(x).sum().mul(loss.factor)

@testset "what a loop needs" begin
    x, y = Float32[1 0; 1 2], Float32[0 1]

    @testset "named parts are dense, shaped and in place" begin
        obj = Objective(fixtures.linear_model(), fixtures.squared_error)
        obj(x, y)
        weight = obj.named_parameters["weight"]
        @test weight isa DenseMatrix{Float32}
        @test weight == [1; 2;;]
        @test obj.named_gradients == Dict("weight" => [12; 36;;], "bias" => [24])
        weight .= 5
        obj.named_parameters["bias"] -= [1]
        @test obj.parameters == [5, 5, 2]
        @test collect(keys(obj.named_parameters)) == ["weight", "bias"]
        close(obj)
        @test isreleased(weight)
    end

    @testset "a channels-last weight has its axes in order, and a part keeps the memory" begin
        model = torch.nn.Conv2d(3, 4, (2, 5)).to(memory_format = torch.channels_last)
        expected = @scope Array(borrow(model.weight))
        held = Any[Objective(model, fixtures.squared_error).named_parameters["weight"]]
        collect_both()
        @test only(held) == expected
        release!(held)
        release!(model)
    end

    @testset "metrics, keywords and evaluation" begin
        function loss(model, input = nothing; x = input, scale = 1)
            out = model(x)
            return out.sum().mul(scale),
                Dict("y" => out, "top" => out.max(), "mode" => model.training)
        end
        obj = Objective(fixtures.linear_model(), loss)
        @test obj.metrics === nothing
        @test obj(x; scale = 2) == 26
        @test obj.metrics == Dict("y" => [6 7], "top" => 7, "mode" => true)
        @test obj.metrics["y"] isa Matrix{Float32}
        @test PyBridge.evaluate(obj, x; scale = 3) == 39
        @test obj.metrics["mode"] === false
        @test obj.gradient == [2, 6, 4]
        @test PyBridge.accumulate!(obj, [(x,), Dict(:x => x)]; scale = 4) == 52
        @test_throws "each batch" PyBridge.accumulate!(obj, [(x,), nothing, (x,)])
        close(obj)
    end

    @testset "a callable struct is a loss like any other" begin
        obj = Objective(fixtures.linear_model(), ScaledLoss(2))
        @test obj(x) == 26
        close(obj)
    end

    @testset "a master copy" begin
        model = fixtures.linear_model().half()
        obj = Objective(model, model -> model.weight.sum(); dtype = Float32)
        @test obj.parameters isa PyBridge.CopyHandle{Float32, 1}
        obj.parameters .+= 1
        @test obj() == 5
        @test @scope eltype(borrow(model.weight)) === Float16
        @test_throws "cannot hold" Objective(fixtures.linear_model(), sum; dtype = Float16)
        @test_throws "torch has no type" Objective(model, sum; dtype = BigFloat)
        close(obj)

        obj = Objective(fixtures.linear_model().bfloat16(), model -> model.weight.sum())
        @test (eltype(obj.parameters), obj()) == (Float32, 3)
        close(obj)
    end

    @testset "the value and the gradient at a point, and over many batches" begin
        obj = Objective(fixtures.linear_model(), fixtures.squared_error)
        point = [1.0, 2.0, 2.0]
        loss, gradient = PyBridge.value_and_gradient(obj, point, x, y)
        @test (loss, gradient) == (50, [10, 30, 20])
        @test gradient isa Vector{Float64}

        halves = [(x[:, i:i], y[:, i:i]) for i in 1:2]
        fg, G, Hv = PyBridge.fg!(obj; batches = halves), zeros(3), zeros(3)
        for _ in 1:2
            @test fg(0.0, G, Hv, point, ones(3)) == loss / 2
            @test G == gradient / 2
            @test Hv == PyBridge.hvp!(zeros(3), obj, ones(3), x, y) / 2
        end
        @test fg(0.0, nothing, [1, 2, 3]) == 36
        first_only = PyBridge.fg!(obj; batches = halves, weights = [1, 0])
        @test first_only(0.0, G, point) == 25
        @test G == [10, 10, 10]
        once = PyBridge.fg!(obj; batches = Iterators.Stateful(halves))
        once(0.0, G, point)
        @test_throws "used up" once(0.0, G, point)
        @test_throws "one or the other" PyBridge.fg!(obj, x; batches = halves)
        close(obj)
    end

    @testset "a write in the loss to a borrowed weight is as torch's own" begin
        model = fixtures.linear_model()
        weight, value = Ref{Any}(), Ref(5)
        write!() = weight[][1] = value[]
        squares(model) = model.weight.square().sum()
        obj = Objective(
            model,
            (model, late) -> late ?
                first((squares(model), write!())) :
                (write!(); squares(model)),
        )
        weight[] = borrow(model.weight)
        @test obj(false) == 29
        @test (obj.parameters, obj.gradient) == ([5, 2, 3], [10, 4, 0])
        value[] = 6
        @test_throws "modified by an inplace operation" obj(true)
        release!(weight[])
        close(obj)
    end

    @testset "a rebinding before the step is taken in" begin
        model = fixtures.linear_model()
        obj = Objective(model, fixtures.squared_error)
        for step! in (
                θ -> θ .-= 1,
                θ -> view(θ, 3:3) .-= 1,
                θ -> axpy!(-1.0f0, ones(Float32, 3), θ),
            )
            obj(x, y)
            model.bias.data = model.bias.data.mul(2)
            step!(obj.parameters)
        end
        close(obj)
        @test model.bias.item() == 17
    end
end
