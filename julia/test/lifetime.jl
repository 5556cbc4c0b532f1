"Borrow 1000 floats, and return only `alias` of the handle."
@noinline function only_alias(alias)
    pyrun("t = torch.arange(1000.0).reshape(10, 100)")
    pyrun("watch = weakref.ref(t.untyped_storage())")
    h = borrow_python("t")
    pyrun("del t")
    return Ref{Any}(alias(h))
end

@noinline holds_values(held) = vec(held[]) == 0:999

@noinline function lend_and_slice()
    A = Float32.(0:999)
    @scope pybind("piece", lend(A))
    pyrun("piece = piece[10:20]")
    return WeakRef(PyBridge.buffer(A))
end

@testset "lifetime" begin
    @testset "release" begin
        producer = fixtures.Producer()
        h = borrow(producer)
        aliases = (h, vec(h), view(h, :, 1), h')
        @test sum(h) == 15
        release!(h)
        @test producer.deleted == 1
        release!(h)
        for alias in aliases
            @test_throws ReleasedError alias[1]
            @test_throws ReleasedError alias .= 0
            @test_throws ReleasedError sum(alias)
            @test_throws ReleasedError Array(alias)
            @test_throws ReleasedError lend(alias)
        end
        @test_throws ReleasedError h * ones(Float32, 2, 40)
        @test_throws ReleasedError keep(h)
        collect_both()
        @test producer.deleted == 1
    end

    @testset "an alias keeps the tensor" for alias in (
            h -> reshape(h, 20, 50),
            vec,
            h -> view(h, :, :),
        )
        held = only_alias(alias)
        collect_both()
        churn(1000)
        @test holds_values(held)
        @test !pyvalue("watch() is None")
        held[] = nothing
        collect_both()
        @test pyvalue("watch() is None")
    end

    @testset "an abandoned empty tensor is given back" begin
        producer = fixtures.Producer((0, 3))
        (@noinline () -> size(borrow(producer)))()
        collect_both()
        @test producer.deleted == 1
    end

    @testset "a torch slice keeps lent memory" begin
        watch = lend_and_slice()
        collect_both()
        churn(1000)
        @test listed("piece") == 10:19
        @test (@noinline () -> watch.value !== nothing)()
        pyrun("del piece")
        collect_both()
        @test watch.value === nothing
    end

    @testset "a borrow that is lent on outlives its release" begin
        producer = fixtures.Producer()
        @scope pybind("t", lend(borrow(producer)))
        @test producer.deleted == 0
        @test vec(listed("t")) == 0:5
        pyrun("del t")
        @test producer.deleted == 1
    end

    @testset "push! to a lent vector" begin
        v = Float32.(1:1000)
        @scope pybind("t", lend(v))
        if VERSION >= v"1.11"
            append!(v, zeros(100_000))
        else
            @test_throws "cannot resize" push!(v, 0)
        end
        collect_both()
        churn(1000)
        @test listed("t") == 1:1000
        pyrun("del t")
    end

    @testset "$change on a borrowed tensor" for change in (
            "t.set_(torch.zeros(3))",
            "t.data = torch.zeros(3)",
            "t.resize_(10**6)",
            "t.untyped_storage().resize_(0)",
        )
        pyrun("t = torch.arange(100_000.0)")
        h = borrow_python("t")
        if occursin("resize", change)
            @test_throws "not resizable" pyrun(change)
        else
            pyrun(change)
        end
        pyrun("del t")
        churn(100_000)
        @test h == 0:99_999
        release!(h)
    end

    @testset "a million exchanges" begin
        function exchange(tensor, rounds)
            total = 0.0
            for i in 1:rounds
                h, lent = borrow(tensor), lend([Float64(i)])
                back = borrow(lent)
                total += h[1] + back[1]
                iseven(i) && release!((h, lent, back)) # the others are left to finalizers
                i % 2000 == 0 && GC.gc(false)
            end
            return total
        end
        collect_both()
        before, rounds = PyBridge.stats(), 334_000
        tensor = torch.ones(1)
        references = PyBridge.pyimport("sys").getrefcount(tensor)
        @test exchange(tensor, rounds) == rounds + sum(1:rounds)
        collect_both()
        @test PyBridge.stats() == before
        @test PyBridge.pyimport("sys").getrefcount(tensor) == references
    end

    @testset "other threads" begin
        producer = fixtures.Producer()
        h = borrow(producer)
        errors = Any[]
        Threads.@threads :static for _ in 1:Threads.nthreads()
            Threads.threadid() == last(Threads.threadpooltids(:default)) || continue
            h .+= 1
            release!(h)
            try
                borrow(producer)
            catch err
                push!(errors, err)
            end
        end
        if Threads.nthreads() > 1
            @test only(errors) isa PyBridge.ThreadError
            @test (producer.exported, producer.deleted) == (1, 1)
            @test convert(Vector{Int}, producer.values) == 1:6
        else
            @test_skip "needs two threads"
        end
    end
end
