# Gradients from PyTorch and Adam in Julia, through PythonCall and DLPack.jl with no thought for
# memory: `careless.jl JOB`.

using DLPack, PythonCall, TOML

const SETTINGS = TOML.parsefile(ARGS[1])
SETTINGS["device"] == "cpu" || @eval using CUDA

include("../../examples/adam.jl")

const unet = pyimport("benchmarks.unet.model")
const meters = pyimport("benchmarks.unet.meter")

shared(tensor) = from_dlpack(tensor.detach().view(-1))

function new_step(model, rate)
    parameters = collect(model.parameters())
    weights = map(shared, parameters)
    states = [Adam(weight; rate) for weight in weights]
    return function (batch)
        model.zero_grad()
        loss = unet.loss(model, batch...)
        loss.backward()
        for (adam, weight, parameter) in zip(states, weights, parameters)
            step!(adam, weight, shared(parameter.grad))
        end
        return pyconvert(Float64, loss.item())
    end
end

function main(job)
    new_step(job.model(), 0.0)(job.smallest_batch())
    model, batch = job.model(), job.batch()
    train = new_step(model, SETTINGS["rate"])
    GC.gc()
    before, meter = Base.gc_bytes(), meters.Meter(job)
    for _ in 1:SETTINGS["steps"]
        meter.stepped(train(batch))
    end
    meter.finish(model, batch, (Base.gc_bytes() - before) / SETTINGS["steps"])
    versions = "Julia $VERSION, PythonCall $(pkgversion(PythonCall)), DLPack $(pkgversion(DLPack))"
    return meters.say(; versions)
end

try
    main(unet.Job(ARGS[1]))
catch err
    err isa PyException && pyisinstance(err, pyimport("torch").OutOfMemoryError) ||
        rethrow()
    meters.say(out_of_memory = true)
end
