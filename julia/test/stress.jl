# Julia's side of `stress.py`. An alias is a `Ref` to an array, which Python holds as an opaque value.

using PyBridge

spawned(f) = fetch(Threads.@spawn f())

function churning_read(array)
    for _ in 1:20
        sum(Base.inferencebarrier(zeros(1000)))
    end
    return Tuple(array)
end

function threaded_read(array)
    parts = zeros(Float32, length(array))
    Threads.@threads for i in eachindex(array)
        parts[i] = only(fill(array[i], 1))
    end
    return Tuple(parts)
end

"Each task borrows in a scope of its own, and gives way beneath Python's frames."
function interleaved(makers, through)
    tasks = map(enumerate(makers)) do (i, make)
        @async @scope begin
            h = borrow(make())
            total = through(
                () -> (foreach(_ -> yield(), 1:i); through(() -> (yield(); sum(h)))),
            )
            total + sum(borrow(lend(h)))
        end
    end
    return Any[fetch(task) for task in tasks]
end

function descend(obj, x)
    loss = obj(x)
    return loss, Tuple(obj.gradient)
end

(;
    borrow = make -> Ref{Any}(borrow(make())),
    own = () -> Ref{Any}(Float32[0, 1, 2, 3, 4, 5]),
    view = (ref, skip) -> Ref{Any}(skip == 0 ? vec(ref[]) : @view ref[][(skip + 1):end]),
    lend = ref -> ref[],
    write = (ref, value) -> (ref[][1] = value; nothing),
    reads = (
        ref -> Tuple(ref[]),
        ref -> threaded_read(ref[]),
        ref -> fetch(@async (sleep(0); Tuple(ref[]))),
        PyBridge.nogil(ref -> churning_read(ref[])),
        PyBridge.nogil(ref -> threaded_read(ref[])),
    ),
    releases = (
        ref -> release!(ref[]),
        ref -> spawned(() -> release!(ref[])),
        ref -> fetch(@async release!(ref[])),
        PyBridge.nogil(ref -> release!(ref[])),
    ),
    release_while_pinned = PyBridge.nogil((ref, look) -> (release!(ref[]); look())),
    fail = (make, raise) -> @scope(
        (h = borrow(make()); lend(h); raise(); error("on purpose")),
    ),
    interleaved,
    descend,
    # An idle thread keeps its last task alive, and with it what that task read.
    replace_last_tasks = () -> Threads.@threads(:static, for _ in 1:Threads.nthreads() end),
    collect = full -> GC.gc(full),
)
