@testset "Objective" begin
    x, y = Float32[1 0; 1 2], Float32[0 1]

    @testset "staged: $staged" for staged in (false, true)
        model = fixtures.linear_model()
        obj = @scope Objective(model, fixtures.squared_error; staged)
        @test obj.parameters isa TensorHandle{Float32, 1}
        @test obj.parameters == [1, 2, 3]
        @test obj.layout == Dict("weight" => 1:2, "bias" => 3:3)
        @test obj(x, y) === 72.0
        @test obj.gradient == [12, 36, 24]

        obj.parameters[obj.layout["bias"]] .= -3
        @test model.bias.item() == (staged ? 3 : -3)
        PyBridge.sync!(obj)
        @test model.bias.item() == -3
        @test obj(x, y) == 0

        obj.parameters .= 5
        parameters = obj.parameters
        close(obj)
        close(obj)
        @test model.bias.item() == 5
        @test isreleased(parameters)
        @test_throws "closed" obj(x, y)
        @test repr(obj) == "Objective{Float32}(closed)"
    end

    @testset "a loss written in Julia" begin
        mse = torch.nn.functional.mse_loss
        obj = Objective(fixtures.linear_model(), (model, x, y) -> mse(model(x), y))
        before = PyBridge.stats()
        @test obj(x, y) == 36
        @test obj.gradient == [6, 18, 12]
        @test PyBridge.stats() == before
        close(obj)
    end

    @testset "errors leave the model as it was" begin
        model = fixtures.linear_model()
        @test_throws "torch.nn.Module" Objective("model", fixtures.squared_error)
        obj = Objective(model, (model, x) -> model(x))
        @test_throws "must be a scalar" obj(x)
        released = fresh()
        release!(released)
        @test_throws ReleasedError obj(released)
        @test obj.parameters == [1, 2, 3]
        @test obj(x[:, 1:1]) == 6
        close(obj)
    end

    @testset "it is Python's Objective in Python, and itself again in Julia" begin
        obj = Objective(fixtures.linear_model(), fixtures.squared_error)
        @test pyvalue("lambda obj: obj.parameters.sum().item()")(obj) == 6
        @test pyvalue("lambda obj: obj")(obj) === obj
        pyvalue("lambda obj: obj.close()")(obj)
        @test isreleased(obj.parameters)
    end
end
