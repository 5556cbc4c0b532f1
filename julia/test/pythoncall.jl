@testset "PythonCall" begin
    pytorch = PythonCall.pyimport("torch")

    @testset "a lent tensor goes wherever a Py does" begin
        @scope begin
            A = Float32[1, 2]
            lent = lend(A)
            @test pyconvert(Float64, pytorch.cat((lent, lent)).sum().item()) == 6
            @test pyconvert(Float64, (pytorch.ones(2) * lent).sum().item()) == 3
            @test pylen(lent) == 2
            @test pyisinstance(pylist([lent])[0], pytorch.Tensor)
            pytorch.neg(pytorch.ones(2); out = lent)
            @test A == [-1, -1]
        end
    end

    @testset "a handle goes as a tensor that outlives it" begin
        tensor = @scope Py(view(borrow_python("torch.arange(1000.0)"), 2:3))
        collect_both()
        churn(1000)
        @test pyconvert(Vector, tensor.tolist()) == [1, 2]
    end

    @testset "a scope leaves a Py alone" begin
        made = []
        @scope (push!(made, pytorch.ones(2)); borrow(made[1]); nothing)
        @test pylen(made[1]) == 2
    end

    @testset "a PyArray can be borrowed" begin
        @test @scope borrow(PyArray(PythonCall.pyimport("numpy").arange(3))) == 0:2
    end

    @testset "a PyArray is never released" begin
        array = PyArray(pytorch.arange(100_000.0).numpy())
        @test_throws "Use `borrow`" release!(array)
        release!([array])
        churn(100_000)
        @test array == 0:99_999
    end

    @testset "a loss in Julia gets Py values from a Py model" begin
        model = PythonCall.pyimport("fixtures").linear_model()
        obj = Objective(model, (model, x) -> ((model(x) - 1)^2).sum())
        @test obj(pytorch.ones(2)) == 25
        @test obj.gradient == [10, 10, 10]
        close(obj)
    end

    @testset "a PyException passes through as Python's own" begin
        caught = try
            pyvalue("lambda f: f()")(() -> pybuiltins.int("x"))
        catch err
            err
        end
        @test caught.type == "ValueError"
    end

    @testset "release! of a Py" begin
        tensor = pytorch.ones(2)
        fixtures.watch(tensor)
        release!((tensor, Py(nothing), Py(true), pybuiltins.int))
        @test fixtures.count_watched() == 0
        release!(tensor)
        uses = (
            pytruth,
            length,
            hash,
            -,
            x -> x == x,
            x -> 1 + x,
            x -> x < 1,
            x -> x.T,
            x -> x(),
        )
        foreach(use -> @test_throws("released", use(tensor)), uses)
        @test_throws ReleasedError borrow(tensor)
        @test occursin("released", repr(tensor))
        @test pyconvert(Tuple, pyeval("lambda *a: a", Main)(nothing, true)) ==
            (nothing, true)
        @test pyconvert(Int, pybuiltins.int("3")) == 3
    end

    @testset "PythonCall's calls take the GIL back under nogil" begin
        total = PyBridge.nogil() do n
            @test !PyBridge.has_gil()
            @test_throws PyException pybuiltins.int("x")
            sum(i -> pyconvert(Int, pytorch.ones(2).sum().long().item() + 1000i), 1:n)
        end
        @test total(100) == 200 + 1000 * 5050
    end

    @testset "govern! hooks PythonCall, and is undone" begin
        table() = [
            getfield(PythonCall.C.POINTERS, i)
            for i in 1:nfields(PythonCall.C.POINTERS)
        ]
        original = table()
        @test PyBridge.govern!()
        @test PyBridge.govern!()
        @test table() != original
        @test pyconvert(Float64, (-pytorch.ones(2)^2 * 3)[0].item()) == -3
        @test_throws PyException pybuiltins.int("x")
        @test !PyBridge.govern!(false)
        @test table() == original
        extension = Base.get_extension(PyBridge, :PyBridgePythonCallExt)
        bypassed() = extension.set_hook(true; install = Returns(nothing))
        @test !@test_logs (:warn, r"trial call.*@scope") bypassed()
        @test table() == original
    end
end
