# A long run on four threads: `soak.jl SHARE`, where 1 is 100,000 steps and 10 million exchanges.

using PyBridge
using Test

PyBridge.pyimport("sys").path.insert(0, @__DIR__)

const torch = PyBridge.pyimport("torch")
const fixtures = PyBridge.pyimport("fixtures")
const SHARE = parse(Float64, ARGS[1])
const MIB = 2^20

torch.set_num_threads(1)

"Call `f` for each of `count` numbers, and give the highest resident size in each tenth, in MiB."
function resident_by_tenth(f, count)
    return map(Iterators.partition(1:count, cld(count, 10))) do tenth
        maximum(i -> (f(i); fixtures.resident_bytes()::Int ÷ MIB), tenth)
    end
end

function check_flat(name, resident)
    println(name, ", resident MiB by tenth: ", join(resident, ' '))
    # Julia's heap takes a while to reach its size, so a short run says nothing of this.
    SHARE >= 1 && @test maximum(resident[6:end]) - maximum(resident[1:5]) < 32
    return nothing
end

function train(steps)
    obj = Objective(fixtures.linear_model(), fixtures.squared_error)
    resident = resident_by_tenth(steps) do _
        @scope begin
            x = borrow(torch.randn(64, 2))
            obj(x, Float32[2 -3] * x .+ 0.5f0)
            Threads.@threads for i in eachindex(obj.parameters)
                obj.parameters[i] -= 0.002f0 * obj.gradient[i]
            end
        end
    end
    @test obj.parameters ≈ [2, -3, 0.5] atol = 1.0e-4
    close(obj)
    return resident
end

"Lend 500 arrays and borrow each back. Other threads check them, and end them in three ways."
function exchange(batch, wrong)
    @scope begin
        handles = Any[borrow(lend(fill(batch + i, 8))) for i in 1:500]
        foreach(i -> keep(handles[i]), 3:3:500) # these are left to the collector
        Threads.@threads for i in eachindex(handles)
            all(==(batch + i), handles[i]) || Threads.atomic_add!(wrong, 1)
            i % 3 == 1 && release!(handles[i])
            handles[i] = nothing
            i == 250 && batch % 10 == 0 && GC.gc(false)
        end
    end
    return nothing
end

@testset "soak" begin
    @test Threads.nthreads() == 4
    steps, batches, wrong = round(Int, 100_000SHARE),
        round(Int, 10_000SHARE),
        Threads.Atomic{Int}(0)
    check_flat("$steps steps", train(steps))
    check_flat(
        "$(1000batches) exchanges",
        resident_by_tenth(i -> exchange(i, wrong), batches),
    )
    @test wrong[] == 0
    PyBridge.reclaim()
    println(PyBridge.stats())
    @test all(iszero, PyBridge.stats()[(:borrowed, :borrowed_bytes, :lent, :lent_bytes)])
end
