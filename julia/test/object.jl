@testset "Object" begin
    @testset "properties, calls and conversion" begin
        @scope begin
            @test PyBridge.pyimport("math").sqrt(4) === 2.0
            @test builtins.divmod(7, 2) === (3, 1)
            @test builtins.pow(2, 100) == big(2)^100
            @test builtins.int("ff"; base = 16) == 255
            box = PyBridge.pyimport("types").SimpleNamespace()
            box.name = "größe"
            @test (box.name, hasproperty(box, :other)) == ("größe", false)
            @test :name in propertynames(box)
            @test repr(box) == "PyBridge.Object(namespace(name='größe'))"
            @test convert(Float32, torch.tensor(1.5)) === 1.5f0
            @test convert(Tuple, torch.ones(2, 3).shape) === (2, 3)
            @test convert(Vector{Int}, pyvalue("[1, 2]")) == [1, 2]
            @test convert(Array, torch.ones(2, 3)) == ones(Float32, 3, 2)
            @test convert(Dict{String, Vector{Int}}, pyvalue("{'a': [1]}")) ==
                Dict("a" => [1])
            @test_throws "not a number" convert(Int, box)
            @test_throws "cannot be converted" convert(String, box)
            @test_throws "cannot copy" deepcopy(box)
            @test_throws "cannot copy" serialize(IOBuffer(), box)
            @test_throws "copy = true" torch.sum(1:3)
        end
    end

    @testset "Python's errors keep their type, text and stack, but no locals" begin
        errors = map(1:30) do _
            try
                fixtures.failing_loss(nothing)
            catch err
                err
            end
        end
        err = last(errors)
        @test err isa PythonError
        @test (err.type, err.message) == ("ValueError", "no good")
        @test occursin("in failing_loss", sprint(showerror, err))
        @test fixtures.count_watched() == 0
    end

    @testset "Julia's errors come back through Python as themselves" begin
        thrown = DomainError(-1, "mine")
        caught = try
            pyvalue("lambda f: f()")(() -> throw(thrown))
        catch err
            err
        end
        @test caught === thrown
    end

    @testset "Python's half joins this Julia" begin
        @test PyBridge.pyimport("pybridge").seval("WITH_PYTHONCALL") === WITH_PYTHONCALL
    end
end
