# Threads, signals and child processes. Julia is first in `process_cases.jl CASE,... HOST`; when
# Python is first, it includes this file and calls the same functions.

"pythoncall" in ARGS && @eval using PythonCall
using PyBridge

PyBridge.pyimport("sys").path.insert(0, @__DIR__)

const torch = PyBridge.pyimport("torch")
const fixtures = PyBridge.pyimport("fixtures")
const cases = PyBridge.pyimport("process_cases")

torch.set_num_threads(1)

held() = (PyBridge.stats().borrowed, PyBridge.stats().lent)

function threads_drop_and_collect()
    @assert Threads.nthreads() == 4
    producers = [fixtures.Producer() for _ in 1:4000]
    for part in Iterators.partition(producers, 200)
        handles = Any[borrow(producer) for producer in part]
        Threads.@threads for i in eachindex(handles)
            @assert sum(handles[i]) == 15
            isodd(i) && release!(handles[i])
            handles[i] = nothing
            i % 25 == 0 && GC.gc(false)
        end
    end
    PyBridge.reclaim()
    @assert all(producer -> producer.deleted == 1, producers)
    @assert held() == (0, 0)
    return release!(producers)
end

function python_worker()
    cases.on_a_worker_thread(() -> ones(Float32, 1000))
    @assert held() == (0, 0)
    return nothing
end

function native_deleter()
    consumer, numpy = fixtures.NativeConsumer(), PyBridge.pyimport("numpy")
    original, numpy.from_dlpack = numpy.from_dlpack, consumer.from_dlpack
    producer = fixtures.Producer()
    @scope begin
        h = borrow(producer)
        foreach(_ -> lend(h; to = :numpy), 1:200)
    end
    numpy.from_dlpack = original
    @assert held() == (1, 200) && producer.deleted == 0
    consumer.delete_all()
    @assert held() == (0, 0) && producer.deleted == 1
    return nothing
end

child_processes() = cases.in_child_processes(() -> ones(Float32, 3))

"Leave handles live both ways, and more on both queues."
function leave_handles()
    global borrowed = keep(borrow(torch.ones(1000)))
    global objective = Objective(fixtures.linear_model(), (model, x) -> model(x).sum())
    objective(ones(Float32, 2, 1))
    cases.kept = (lend(ones(1000)), lend(borrowed), sin, objective)
    foreach(_ -> (borrow(torch.ones(10)); lend(ones(10))), 1:20)
    return GC.gc(false)
end

exit_normally() = leave_handles()
exit_by_error() = (leave_handles(); error("on purpose"))
exit_with_code() = (leave_handles(); exit(7))

function train_until(obj, stop)
    @scope while !stop()
        x = torch.ones(256, 2)
        fixtures.watch(x)
        h = borrow(x)
        h[1] = 2
        obj(lend(h), zeros(Float32, 1, 256))
        obj.parameters .-= 1.0f-6 .* obj.gradient
    end
    return nothing
end

function interrupts()
    Base.exit_on_sigint(false)
    obj = Objective(
        fixtures.linear_model(),
        (model, x, y) -> fixtures.squared_error(model, x, y),
    )
    steps = Ref(0)
    for _ in 1:10
        train_until(obj, () -> (steps[] += 1) % 5 == 0) # the next steps work
        before = held()
        try
            println("ready")
            flush(stdout)
            train_until(obj, () -> (steps[] += 1) < 0)
        catch err
            err isa InterruptException || rethrow()
        end
        # Python's own frames may be in a cycle with the interrupt, but Julia's collector is not run.
        @scope PyBridge.pyimport("gc").collect()
        @assert held() == before
        @assert fixtures.count_watched() == 0
    end
    return close(obj)
end

if abspath(PROGRAM_FILE) == @__FILE__
    foreach(case -> getfield(Main, Symbol(case))(), split(ARGS[1], ','))
    println("done")
end
