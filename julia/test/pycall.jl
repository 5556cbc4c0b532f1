# The PyCall extension. It runs in a process of its own, since PyCall must host Python.

using PyBridge
using PyCall
using Test

pushfirst!(PyVector(pyimport("sys")."path"), @__DIR__)
const torch = pyimport("torch")
const fixtures = pyimport("fixtures")

@testset "PyCall" begin
    @testset "borrow, lend and scopes" begin
        producer, made = fixtures.Producer(), []
        @scope (push!(made, borrow(producer)); @test(made[1][3, 2] == 5); nothing)
        @test producer.deleted == 1
        @test_throws PyBridge.ReleasedError made[1][1]
        A = Float32[1, 2]
        @scope torch.neg(torch.ones(2); out = lend(A))
        @test A == [-1, -1]
    end

    @testset "a handle goes as a tensor: $dtype" for dtype in (:float32, :uint8)
        @scope begin
            h = borrow(torch.ones(4; dtype = getproperty(torch, dtype)))
            @test torch.is_tensor(h) && torch.is_tensor(view(h, 1:2))
        end
    end

    @testset "Objective" begin
        for loss in (fixtures."squared_error", (model, x, y) -> ((model(x) - y)^2).sum())
            obj = Objective(fixtures.linear_model(), loss)
            @test obj(torch.ones(2), Float32[1]) == 25
            @test obj.gradient == [10, 10, 10]
            close(obj)
        end
    end

    @testset "release!" begin
        tensor = torch.ones(2)
        fixtures.watch(tensor)
        release!(tensor)
        release!(tensor)
        @test_throws "released" tensor.shape
        @test_throws PyBridge.ReleasedError borrow(tensor)
        @test fixtures.count_watched() == 0
    end

    @testset "out of memory is recognised through PyError" begin
        attempts = Ref(0)
        @test PyBridge.retry_on_oom(
            () -> torch.ones((attempts[] += 1) == 1 ? 2^50 : 1).item(),
        ) ==
            1
    end
end
