fresh() = borrow_python("torch.ones(2)")

struct Holder
    held::Any
end

@testset "scopes" begin
    @testset "release what is made inside, and nothing else" begin
        outer = fresh()
        made = []
        @test scope(() -> (push!(made, fresh(), torch.ones(1)); sum(outer))) == 2
        @test isreleased(made[1])
        @test_throws ReleasedError made[2].shape
        @test !isreleased(outer)
        release!(outer)
    end

    @testset "on errors" begin
        made = []
        @test_throws BoundsError @scope push!(made, fresh())[1][3]
        @test isreleased(made[1])
    end

    @testset "the result passes to the enclosing scope" for (wrap, unwrap) in (
            (identity, identity),
            (h -> (1, (h,)), x -> x[2][1]),
            (h -> (; h), x -> x.h),
            (h -> Any[1, [h]], x -> x[2][1]),
            (h -> Dict(:h => h), x -> x[:h]),
            (h -> view(h, 1:1)', identity),
            (Holder, x -> x.held),
            (h -> () -> h, f -> f()),
            (h -> (cycle = Any[h]; push!(cycle, cycle)), first),
        )
        local result
        scope() do
            result = @scope wrap(fresh())
            @test !isreleased(unwrap(result))
            return nothing
        end
        @test isreleased(unwrap(result))
    end

    @testset "keep" begin
        kept = []
        @scope begin
            @scope (push!(kept, keep(vec(fresh())), keep([fresh()])[1]); nothing)
            nothing
        end
        @test !any(isreleased, kept)
        release!(kept)
        @test all(isreleased, kept)
    end

    @testset "loops" begin
        made = []
        @scope for i in 1:10, j in 1:1
            @test all(isreleased, made)
            push!(made, fresh())
            i == 2 && continue
            i == 4 && break
            last(made)
        end
        @scope while length(made) < 6
            @test all(isreleased, made)
            push!(made, fresh())
        end
        @test length(made) == 6
        @test all(isreleased, made)
    end

    @testset "return, functions and assignment" begin
        made = []
        @scope function second_of_three()
            @scope for i in 1:3
                push!(made, fresh())
                map(x -> (return x), made)
                i == 2 && return made[end]
            end
        end
        h = second_of_three()
        @test map(isreleased, made) == [true, false]
        @scope assigned = fresh()
        @test !isreleased(assigned)
        release!((h, assigned))
    end

    @testset "at the REPL, a loop assigns to globals as a plain one does" begin
        as_typed(ex) = Expr(:block, Expr(:softscope, true), ex)
        session = Module()
        Core.eval(session, :(using PyBridge; total = 0; made = []))
        for loop in (:(for _ in 1:3 end), :(while total < 10 end))
            push!(last(loop.args).args, :(total += sum(last(push!(made, $fresh())))))
            Core.eval(session, as_typed(:(@scope $loop)))
        end
        @test Core.eval(session, :total) == 10
        @test all(isreleased, Core.eval(session, :made))
    end

    @testset "each task has its own" begin
        turn = Channel{Any}(0)
        task = @async @scope begin
            put!(turn, fresh())
            take!(turn)
            nothing
        end
        theirs = take!(turn)
        mine = fresh()
        @scope nothing
        @test !isreleased(theirs)
        put!(turn, nothing)
        wait(task)
        @test isreleased(theirs) && !isreleased(mine)
        release!(mine)
    end
end
