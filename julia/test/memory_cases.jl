# Memory that must come back. Each case needs a fresh process: `memory_cases.jl CASE [pythoncall]`.

const WITH_PYTHONCALL = "pythoncall" in ARGS

WITH_PYTHONCALL && @eval using PythonCall
using PyBridge
using Test

PyBridge.pyimport("sys").path.insert(0, @__DIR__)

"Imports as the user of this host would, so that results are its own kind of wrapper."
const import_module = WITH_PYTHONCALL ? PythonCall.pyimport : PyBridge.pyimport
const torch = import_module("torch")
const fixtures = PyBridge.pyimport("fixtures")
const MB = 10^6

torch.set_num_threads(1)

resident() = fixtures.resident_bytes()::Int
alive() = fixtures.count_watched()::Int
block(megabytes) = torch.ones(megabytes * MB ÷ 4)
@noinline watched(tensor) = (fixtures.watch(tensor); tensor)

"The resident size after each of `steps` calls of `f`, less that before them."
function growth(f, steps)
    before = resident()
    return [(f(); resident() - before) for _ in 1:steps]
end

"""
Test that `steps` calls of `f` never have `limit` more bytes allocated. In some runs glibc cannot reuse
the holes between aligned blocks, so the resident size is allowed three times as much.
"""
function test_bounded(f, steps, limit)
    host_use = PyBridge.pyimport("pybridge._governor.readings").host_use
    allocated() = first(host_use(0))
    before = most = allocated()
    grown = growth(() -> (f(); most = max(most, allocated())), steps)
    @test most - before < limit
    @test maximum(grown) < 3limit
end

tensor = nothing

# Not inlined, since a running function's frame may still root a value that it is done with.
@noinline function rebind_and_clear()
    for _ in 1:5
        global tensor = watched(block(100))
    end
    global tensor = nothing
    return nothing
end

function rebind()
    PyBridge.reclaim()
    before = resident()
    rebind_and_clear()
    waiting = alive()
    result = PyBridge.reclaim()
    @test waiting >= 1
    @test alive() == 0
    @test result.freed_bytes ≈ waiting * 100MB rtol = 0.1
    @test resident() - before < 50MB
end

@noinline doubled(model, x) = torch.cat((model(x), model(x)))

function forward_passes(way)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh())
    pass() = (doubled(model, torch.ones(2000, 256)); nothing) # pins about 10 MB
    pass()
    way == :govern && @test PyBridge.govern!() == WITH_PYTHONCALL
    grown = growth(way == :scope ? () -> @scope(pass()) : pass, 300)
    @test maximum(grown) < 400MB # of 3,000 MB
    @test maximum(grown[200:end]) < maximum(grown[1:100]) + 100MB
end

scoped_passes() = forward_passes(:scope)
governed_passes() = forward_passes(:govern)

function abandoned_borrows()
    borrow(block(4))
    PyBridge.govern!(budget = "200 MB")
    test_bounded(() -> borrow(block(4)), 3000, 260MB)
    @test PyBridge.stats().full_collections <= 10
end

function large_live_data()
    PyBridge.govern!(budget = "128 MB")
    live = Any[watched(block(100)) for _ in 1:6]
    PyBridge.reclaim() # makes it old
    before = PyBridge.stats()
    test_bounded(() -> borrow(block(4)), 1000, 250MB)
    @test PyBridge.stats().full_collections - before.full_collections <= 3
    @test alive() == 6

    empty!(live)
    deadline = time() + 300
    while alive() > 0 && time() < deadline
        borrow(block(4))
    end
    @test alive() == 0

    before = PyBridge.stats()
    foreach(_ -> push!(live, block(4)), 1:300)
    # From 128 MB to 1,200 a quarter at a time is 11 reclaims. One that frees a wrapper looks again.
    @test PyBridge.stats().full_collections - before.full_collections <= 2 * 11
end

function failing_loss()
    obj = Objective(fixtures.linear_model(), fixtures.failing_loss)
    errors = []
    grown = growth(30) do
        try
            obj(10^7)
        catch err
            push!(errors, err)
        end
    end
    @test last(grown) - first(grown) < 40MB
    @test alive() == 0
    @test all(err -> (err.type, err.message) == ("ValueError", "no good"), errors)
    @test length(errors) == 30
end

function out_of_memory()
    attempts = Ref(0)
    allocate(megabytes) = (attempts[] += 1; watched(block(megabytes)); :done)
    PyBridge.retry_on_oom(() -> allocate(1))
    PyBridge.reclaim()
    held = Any[block(600)]
    fixtures.limit_address_space(300MB)
    empty!(held)
    @test PyBridge.retry_on_oom(() -> allocate(500)) === :done
    @test attempts[] == 3

    PyBridge.reclaim()
    kept = keep(borrow(block(500)))
    @test_throws [
        "MemoryExhaustedError",
        "can't allocate",
        r"Julia's garbage +cpu +476.8 MiB",
    ] begin
        PyBridge.retry_on_oom(() -> allocate(500))
    end
    @test_throws PyBridge.MemoryExhaustedError PyBridge.retry_on_oom(
        () -> ones(UInt8, 900MB),
    )
    @test sum(view(kept, 1:10)) == 10
    @test_throws DomainError PyBridge.retry_on_oom(() -> sqrt(-1))
end

"Trains until it has been interrupted 20 times, and says when it is ready for each."
function interrupts()
    Base.exit_on_sigint(false)
    model = torch.nn.Linear(256, 256)
    step() = (doubled(model, torch.ones(2000, 256)).sum().backward(); nothing)
    PyBridge.govern!()
    foreach(_ -> step(), 1:20)
    caught, before = 0, PyBridge.stats()
    while caught < 20
        foreach(_ -> step(), 1:10) # a busy machine may fit few in before the interrupt
        try
            println("ready")
            flush(stdout)
            while true
                step()
            end
        catch err
            err isa InterruptException || rethrow()
            caught += 1
        end
    end
    @test PyBridge.stats().minor_collections > before.minor_collections + 20
    @test maximum(growth(step, 100)) < 300MB
end

@testset "$(ARGS[1])" begin
    getfield(Main, Symbol(ARGS[1]))()
end
