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

    @testset "indices, length and iteration are Python's" begin
        @scope begin
            list, dict = pyvalue("[1, None, 'c']"), pyvalue("{'a': 1, (1, 2): 3}")
            @test (list[0], list[-1], length(list), dict["a"], dict[1, 2]) ==
                (1, "c", 3, 1, 3)
            @test collect(list) == [1, nothing, "c"]
            @test collect(pyvalue("(i * i for i in range(3))")) == [0, 1, 4]
            dict["b"] = 2.5
            @test dict.get("b") === 2.5
            @test borrow(torch.arange(6).reshape(2, 3)[1]) == [3, 4, 5]
            @test_throws "KeyError" dict["z"]
            @test_throws "has no len" length(torch)
            @test_throws "not iterable" iterate(torch)
            @test_throws "ZeroDivisionError" collect(pyvalue("(1 / i for i in (1, 0))"))
            @test_throws "slice" list[1:2]
        end
    end

    @testset "a scoped loop holds one of Python's items at a time" begin
        pyrun(
            """
        def batches(count):
            for i in range(count):
                batch = [torch.full((2,), i), torch.ones(2)]
                watch(batch[0])
                yield batch
                del batch
        """,
        )
        batches = pyvalue("batches")
        GC.enable(false)
        for wrap in (
                identity,
                b -> (x for (_, x) in enumerate(b)),
                b -> Iterators.take(b, 4),
            )
            seen, source = Int[], batches(4)
            @scope for (x, _) in wrap(source)
                push!(seen, first(borrow(x)))
                @test fixtures.count_watched() == 1
            end
            release!(source)
            @test seen == 0:3
            @test fixtures.count_watched() == 0
        end
        function second(source)
            @scope for _ in 1:2, (i, (x, _)) in enumerate(source)
                i == 2 && return x
            end
        end
        @test @scope Array(borrow(second(batches(4)))) == [1, 1]
        # What was opened for an item that could not be unpacked is closed.
        @test_throws BoundsError @scope begin
            @scope for (_, _, _) in batches(4) end
        end
        @test PyBridge.current_scope() === PyBridge.UNSCOPED
        @test fixtures.count_watched() == 0
        GC.enable(true)
    end

    @testset "a DataLoader's batches accumulate" begin
        x, y = randn(Float32, 2, 8), randn(Float32, 1, 8)
        obj = Objective(fixtures.linear_model(), fixtures.squared_error)
        loss, gradient = obj(x, y) / 4, obj.gradient / 4 # the mean of four batches' sums
        @scope begin
            data = torch.utils.data
            loader = data.DataLoader(data.TensorDataset(x, y); batch_size = 2)
            for batches in (loader, (batch for batch in loader))
                @test PyBridge.accumulate!(obj, batches) ≈ loss rtol = 1.0e-5
                @test obj.gradient ≈ gradient
            end
        end
        close(obj)
    end

    @testset "a borrow with a type is inferred, or refused" begin
        @scope begin
            t = torch.ones(2, 3)
            @test @inferred(borrow(Matrix{Float32}, t)) isa TensorHandle{Float32, 2}
            @test borrow(Matrix, t) ==
                borrow(Array{Float32}, t) ==
                borrow(Array, t) ==
                ones(3, 2)
            @test borrow(AbstractMatrix{Float32}, t.t()) isa StridedHandle
            before = PyBridge.stats().borrowed
            @test_throws "element type and rank" borrow(Matrix{Float64}, t)
            @test_throws "element type and rank" borrow(Vector{Float32}, t)
            @test_throws "not packed" borrow(Matrix{Float32}, t.t())
            @test PyBridge.stats().borrowed == before
            for h in (borrow(t), borrow(t.t()))
                twin = convert(typeof(h), fill(2, size(h)))
                @test twin isa typeof(h) && all(==(2), twin) && convert(typeof(h), h) === h
            end
        end
    end

    @testset "a TorchFunction takes and gives nested values" begin
        code = "lambda d, *, k, how: {'y': [d['a'][1] * k, None], 1: (d['b'].c.sum(), how)}"
        @scope begin
            f = PyBridge.TorchFunction(pyvalue(code))
            input = Dict("a" => [[1.0], [2.0, 3.0]], "b" => (; c = ones(Float32, 2)))
            @test f(input; k = 0.5, how = "text") ==
                Dict("y" => ([1.0, 1.5], nothing), 1 => (2, "text"))
            @test_throws "returned a module" PyBridge.TorchFunction(pyvalue(
                "lambda: torch",
            ))()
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
