# Who holds memory in a Julia program, and whether each cure works: `holders.jl [pythoncall]`.

const WITH_PYTHONCALL = "pythoncall" in ARGS

WITH_PYTHONCALL && @eval using PythonCall, DLPack, Optimisers
using PyBridge
using Test

const torch = (WITH_PYTHONCALL ? PythonCall : PyBridge).pyimport("torch")
const process = PyBridge.pyimport("psutil").Process()
const SIZE = 40 * 2^20

block() = torch.ones(SIZE ÷ 4)
resident() = process.memory_info().rss
largest() = first(PyBridge.report().holders)

"Test that what `leak()` leaves is charged to `name`, and that `cure()` and `reclaim()` free it."
function check(name, advice; leak, cure)
    Base.invokelatest(leak)
    PyBridge.reclaim()
    holder, before = largest(), resident()
    @test (holder.name, round(Int, holder.nbytes / 2^20)) == (name, 40)
    @test occursin(advice, holder.cure)
    Base.invokelatest(cure)
    PyBridge.reclaim()
    @test before - resident() > 0.9SIZE
end

module Training
    module Logs
        const HISTORY = []
    end
end

kept = nothing
forget() = global kept = nothing
check_global(make) = check(
    "Julia's Main.kept",
    "nothing";
    leak = () -> (global kept = make()),
    cure = forget,
)

@noinline function while_holding(f, make)
    local_value = make()
    return GC.@preserve local_value (PyBridge.reclaim(); f())
end

@noinline drop(make) = (make(); nothing)

function as_garbage(make)
    PyBridge.reclaim()
    GC.enable(false)
    drop(make)
    holder = largest()
    GC.enable(true)
    return holder.name,
        holder.nbytes ÷ 2^20,
        startswith(holder.cure, "call reclaim()"),
        PyBridge.reclaim().freed_bytes > 0.9SIZE
end

const MAKERS = Any[block, () -> borrow(block())]
WITH_PYTHONCALL && push!(MAKERS, () -> from_dlpack(block()))

@testset "holders" begin
    largest_at_first = PyBridge.report().holders
    @test sum(holder -> holder.nbytes, largest_at_first; init = 0) < 2^22

    for make in [MAKERS; () -> ones(UInt8, SIZE)]
        check_global(() -> (; state = Dict(1 => make())))
        check(
            "Julia's Main.Training.Logs.HISTORY",
            "empty! or release! what is in Main.Training.Logs.HISTORY";
            leak = () -> push!(Training.Logs.HISTORY, make()),
            cure = () -> empty!(Training.Logs.HISTORY),
        )
    end

    @testset "a constant array has no cure" begin
        @eval const FIXED = (; weights = ones(UInt8, 2^21), log = [ones(UInt8, 2^20)])
        @test occursin("restart without the const on Main.FIXED", largest().cure)
    end

    for make in MAKERS
        holder = while_holding(largest, make)
        @test holder.nbytes ÷ 2^20 == 40 && occursin("running Julia function", holder.cure)
        @test PyBridge.reclaim().freed_bytes > 0.9SIZE
    end

    @testset "garbage" begin
        for make in MAKERS
            @test as_garbage(make) == ("Julia's garbage", 40, true, true)
        end
    end

    @testset "a suspended task's variable is found" begin
        ready, done = Base.Event(), Base.Event()
        task = @async while_holding(() -> (notify(ready); wait(done)), block)
        wait(ready)
        @test occursin("running Julia function", largest().cure)
        notify(done)
        wait(task)
        @test PyBridge.reclaim().freed_bytes > 0.9SIZE
    end

    @testset "what Python holds is not Julia's" begin
        main = PyBridge.pyimport("json")
        drop(() -> main.kept = block())
        @test largest().name == "json.kept"
        main.kept = nothing
    end

    WITH_PYTHONCALL &&
        @testset "DLPack.jl and Optimisers.jl" begin
            check_global(() -> from_dlpack(block()[pyslice(2)])) # a sliver pins it all
            check_global(
                () -> Optimisers.setup(Adam(), [ones(Float32, 2^12) for _ in 1:1280]),
            )
            VERSION >= v"1.11" &&
                check_global() do
                    matrix = from_dlpack(block().reshape(2, -1))
                    GC.@preserve matrix PyBridge.reclaim()
                    vec(matrix)
                end
        end
end
