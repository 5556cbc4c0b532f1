@testset "governor" begin
    @testset "budgets" begin
        @test_throws ["ArgumentError", "'lots'", "8GiB"] PyBridge.govern!(budget = "lots")
        @test_throws "budget = \"8g\"" PyBridge.govern!("8g")
    end

    @testset "reclaim follows a chain through both heaps" begin
        @noinline function abandon_chain()
            link = torch.ones(5_000_000)
            fixtures.watch(link)
            for _ in 1:4
                link = builtins.list((Ref(link),))
            end
            return nothing
        end
        abandon_chain()
        result = PyBridge.reclaim()
        @test fixtures.count_watched() == 0
        @test result.freed_bytes > 19_000_000
        @test first.(result.stages) ==
            ["queues", "julia_minor", "python", "julia_full", "caches"]
    end

    @testset "retry_on_oom" begin
        failures = (
            () -> throw(OutOfMemoryError()),
            () -> torch.ones(2^50),
            () -> fetch(@async throw(OutOfMemoryError())),
            () -> pyvalue("lambda f: f()")(() -> throw(OutOfMemoryError())),
        )
        for fail in failures
            attempts = Ref(0)
            @test PyBridge.retry_on_oom(
                () -> (attempts[] += 1) == 1 ? fail() : attempts[],
            ) ==
                2
        end
        attempts = Ref(0)
        @test_throws DomainError PyBridge.retry_on_oom(() -> sqrt(-(attempts[] += 1)))
        @test attempts[] == 1
    end
end
