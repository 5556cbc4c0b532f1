# One run in Lux and Zygote, with no Python in the process: `lux.jl JOB`. It follows the steps of
# `meter.py`, on the network of `model.py`.

using Lux, Optimisers, Random, TOML, Zygote
using Lux.NNlib: DenseConvDims, conv!, ∇conv_data!, ∇conv_filter!

const SETTINGS = TOML.parsefile(ARGS[1])
const ON_HOST = SETTINGS["device"] == "cpu"
ON_HOST || @eval using LuxCUDA

include("lux_memory.jl")

# torch's convolutions do not flip their kernels.
convolution(channels, kernel = 3, activation = relu) = Conv(
    (kernel, kernel, kernel),
    channels,
    activation;
    pad = kernel ÷ 2,
    cross_correlation = true,
)

block(inputs, outputs) = Chain(
    convolution(inputs => outputs),
    convolution(outputs => outputs),
)

join_channels(x, skip) = cat(x, skip; dims = Val(4))

function level(inputs, width, depth)
    depth == 1 && return block(inputs, width)
    widen = ConvTranspose((2, 2, 2), 2width => width; stride = 2, cross_correlation = true)
    inner = Chain(MaxPool((2, 2, 2)), level(width, 2width, depth - 1), widen)
    return Chain(
        block(inputs, width),
        SkipConnection(inner, join_channels),
        block(2width, width),
    )
end

input(name, size...) = read!(
    joinpath(dirname(ARGS[1]), name),
    Array{Float32}(undef, size...),
)

function say(; facts...)
    foreach(((name, value),) -> println(name, "=", repr(value)), pairs(facts))
    return flush(stdout)
end

function new_run(model, device)
    ps, st = Lux.setup(Xoshiro(0), model)
    flat, rebuild = destructure(ps)
    ps = device(rebuild(input("weights", length(flat))))
    return (; model, ps, st, state = Optimisers.setup(Adam(SETTINGS["rate"]), ps))
end

function forward(run, (scan, mask))
    return Zygote.pullback(
        ps -> MSELoss()(first(run.model(scan, ps, run.st)), mask),
        run.ps,
    )
end

function step!(run, batch)
    loss, back = forward(run, batch)
    gradient = only(back(one(loss)))
    Optimisers.update!(run.state, run.ps, gradient)
    return loss, gradient
end

function main(depth, width, size)
    device = ON_HOST ? cpu_device() : gpu_device(; force = true)
    model = Chain(level(1, width, depth), convolution(width => 1, 1, identity))
    smallest = ones(Float32, 2^depth, 2^depth, 2^depth, 1, 1)
    step!(new_run(model, device), device((smallest, copy(smallest))))
    run = new_run(model, device)
    batch = device((input("scan", size..., 1, 1), input("mask", size..., 1, 1)))

    baseline = start_measuring()
    float32 = true
    allocated = bytes_allocated_by() do
        for _ in 1:SETTINGS["steps"]
            seconds = @elapsed begin
                loss, gradient = step!(run, batch)
                SETTINGS["tuned"] && GC.gc()
                ON_HOST || CUDA.synchronize()
            end
            float32 &= loss isa Float32 && eltype(first(destructure(gradient))) === Float32
            say(step = [Float64(loss), seconds])
        end
    end
    say(;
        baseline,
        peak = peak_bytes() - baseline,
        allocated = allocated / SETTINGS["steps"],
    )

    GC.gc()
    say(kept = bytes_held_by(last(forward(run, batch)), (run.ps, batch)))
    GC.gc()
    if ON_HOST
        sizes = level_workspaces(size, 1, width, depth)
        deleteat!(sizes, 3) # nothing needs the gradient of the scan
        say(
            largest = maximum(sizes),
            workspace = sum(sizes) * SETTINGS["steps"] / allocated,
        )
    end
    packages = join(("$m $(pkgversion(m))" for m in (Lux, Lux.NNlib, Zygote)), ", ")
    return say(;
        float32,
        versions = "Julia $VERSION, $packages",
        threads = Threads.nthreads(),
        backend = ON_HOST ? "NNlib's im2col" : "cuDNN",
    )
end

try
    main(SETTINGS["depth"], SETTINGS["width"], Tuple(SETTINGS["size"]))
catch err
    nameof(typeof(err)) in (:OutOfMemoryError, :OutOfGPUMemoryError) || rethrow()
    say(out_of_memory = true)
end
