using LinearAlgebra, PyBridge

include("timing.jl")

const torch = PyBridge.pyimport("torch")

function loop!(y, x)
    for i in eachindex(y, x)
        @inbounds y[i] = 0.5f0 * y[i] + x[i]
    end
    return nothing
end

function kernels()
    # The same memory both ways, because alignment alone moves these times by more than 5%.
    handles = [borrow(torch.rand(256, 256)) for _ in 1:3]
    arrays = [unsafe_wrap(Array, pointer(h), size(h)) for h in handles]
    timer(f, calls) = (@elapsed foreach(_ -> f(), 1:calls)) / calls
    sink = Ref(0.0f0)
    for (work, calls, f) in (
            ("broadcast", 200, (z, y, x) -> z .= 2 .* y .+ x),
            ("loop", 200, (z, y, x) -> loop!(z, x)),
            ("sum", 200, (z, y, x) -> sink[] = sum(x)),
            ("mul!", 4, mul!),
        )
        on((z, y, x)) = () -> f(z, y, x)
        compare(
            "$work on a handle",
            calls,
            on(handles),
            "Array",
            on(arrays);
            rounds = 601,
            timer,
        )
    end
    return release!(handles)
end

exchange(tensor, array) = () -> (release!(borrow(tensor)); release!(lend(array)))

function growth()
    small = exchange(torch.ones(4), ones(Float32, 4))
    length = scaled(2^28)
    large = exchange(torch.empty(length), Vector{Float32}(undef, length))
    compare(
        "exchange of $(Base.format_bytes(4length))",
        20_000,
        large,
        "of 16 bytes",
        small,
    )

    tensor, calls, count = torch.ones(4), scaled(20_000), scaled(1_000_000)
    steady() = median([seconds_each(small, calls) for _ in 1:ROUNDS])
    before = steady()
    live = [(borrow(tensor), lend(ones(Float32, 1))) for _ in 1:count]
    GC.gc()
    crowded = steady()
    release!(live)
    GC.gc()
    return say(
        "exchange with $count live each way",
        crowded,
        "with none",
        (before + steady()) / 2,
    )
end

kernels()
growth()
