# The loop in plain PythonCall, with SGD in Julia: `loop.jl WORKLOAD STEPS WAY`.

using PythonCall
using PyBridge

const NAME, STEPS, WAY = ARGS[1], parse(Int, ARGS[2]), ARGS[3]

const torch = pyimport("torch")
const workloads = pyimport("benchmarks.governor.workloads")
const workload = workloads.build(NAME)
const RATE = pyconvert(Float32, workloads.RATE)

flat(tensor) = PyArray{Float32, 1, true, true, Float32}(tensor.detach().numpy().reshape(-1))

for parameter in workload.parameters
    parameter.grad = torch.zeros_like(parameter)
end
const WEIGHTS = [(flat(p), flat(p.grad)) for p in workload.parameters]

const HELD = Ref{Any}(nothing)

function train_step()
    x, y = torch.rand(workload.input_shape), torch.rand(workload.target_shape)
    output = workload.model(x)
    loss = torch.nn.functional.mse_loss(output, y)
    loss.backward()
    for (weight, gradient) in WEIGHTS
        weight .-= RATE .* gradient
        gradient .= 0
    end
    NAME == "held" && (HELD[] = (output, loss))
    return pyconvert(Float64, loss.item())
end

function train(steps)
    loss = NaN
    for _ in 1:steps
        loss = WAY == "scope" ? (@scope train_step()) : train_step()
        WAY == "full" && GC.gc()
        WAY == "minor" && GC.gc(false)
    end
    return loss
end

function main()
    WAY == "govern" && PyBridge.govern!()
    train(2)
    HELD[] = nothing
    budget = NAME == "live" ? "128MiB" : nothing
    WAY in ("govern", "scope") &&
        PyBridge.govern!(WAY == "govern"; budget) # forgets the warm-up
    live = NAME == "live" ? ([torch.ones(2^24) for _ in 1:16], string.(1:2_000_000)) : ()

    meter = workloads.Meter()
    loss, collecting = NaN, Base.gc_time_ns()
    GC.@preserve live for _ in 1:10
        loss = train(STEPS ÷ 10)
        meter.tick()
    end
    return meter.report(STEPS, loss, (Base.gc_time_ns() - collecting) / 1.0e9)
end

main()
