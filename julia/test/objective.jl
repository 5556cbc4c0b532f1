@testset "Objective" begin
    x, y = Float32[1 0; 1 2], Float32[0 1]

    @testset "staged: $staged" for staged in (false, true)
        model = fixtures.linear_model()
        obj = @scope Objective(model, fixtures.squared_error; staged)
        @test obj.parameters isa (staged ? DenseVector{Float32} : TensorHandle{Float32, 1})
        @test obj.parameters == [1, 2, 3]
        @test obj.layout == Dict("weight" => 1:2, "bias" => 3:3)
        @test obj(x, y) === 72.0
        @test obj.gradient == [12, 36, 24]

        obj.parameters[obj.layout["bias"]] .= -3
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

    @testset "a write between forward and backward is an error" begin
        obj = nothing
        for meddle in (
                p -> p .= 0,
                p -> view(p, 1:2)[1] = 0,
                p -> axpy!(2.0f0, ones(Float32, 3), p),
            )
            function loss(model, x)
                total = model(x).sum()
                @test obj.parameters[1] == 1 # reading is allowed
                meddle(obj.parameters)
                return total
            end
            obj = Objective(fixtures.linear_model(), loss)
            @test_throws ReadOnlyError obj(x)
            @test obj.parameters == [1, 2, 3]
            meddle(obj.parameters)
            @test obj.parameters != [1, 2, 3]
            close(obj)
        end
    end

    @testset "accumulate!" begin
        obj = Objective(fixtures.linear_model(), fixtures.squared_error)
        halves = [(x[:, i:i], y[:, i:i]) for i in 1:2]
        @test PyBridge.accumulate!(obj, halves) == 36
        @test obj.gradient == [6, 18, 12]
        @test PyBridge.accumulate!(obj, halves; weights = [1, 0]) == 36
        @test obj.gradient == [12, 12, 12]
        @test_throws "as many weights" PyBridge.accumulate!(obj, halves; weights = [1])
        @test_throws "must be a tuple" PyBridge.accumulate!(obj, [x])

        alive = Int[]
        function batch(_)
            push!(alive, fixtures.count_watched())
            scans = torch.ones(1, 2)
            fixtures.watch(scans)
            return scans, torch.zeros(1, 1)
        end
        @test PyBridge.accumulate!(obj, (batch(i) for i in 1:20)) == 36
        @test allequal(alive)
        close(obj)
    end

    @testset "hvp!" begin
        obj = Objective(fixtures.linear_model(), fixtures.squared_error)
        design = [x; 1 1]
        v = [1.0, -2.0, 0.5]
        @test PyBridge.hvp!(zeros(3), obj, v, x, y) == 2 * design * design' * v
        @test_throws DimensionMismatch PyBridge.hvp!(zeros(2), obj, v, x, y)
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
