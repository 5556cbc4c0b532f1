# PythonCall, DLPack.jl and Optimisers.jl, as people write it: `loop.jl WORKLOAD STEPS WAY FORM`.

using PythonCall, DLPack, Optimisers, PyBridge

const NAME, STEPS, WAY, FORM = ARGS[1], parse(Int, ARGS[2]), ARGS[3], ARGS[4]
const WARM_UP = 3 # steps that count for the peak and not for the time

WAY == "govern" && PyBridge.govern!()

workload = pyimport("benchmarks.rivals.workloads").build(NAME)
model, batch = workload.model, workload.batch
parameters = collect(model.parameters())
weights = [from_dlpack(p.detach()) for p in parameters]
state = Optimisers.setup(Momentum(1.0f-5), weights)

macro step(number)
    return quote
        x = batch($(esc(number)))[0]
        model.zero_grad()
        output = model(x)
        loss = output.square().mean()
        loss.backward()
        gradients = [from_dlpack(p.grad) for p in parameters]
        Optimisers.update!(state, weights, gradients)
        pyconvert(Float64, loss.item())
    end
end

@noinline train_step(number) = @step number

function care()
    WAY == "govern" && return nothing
    GC.gc(WAY == "full")
    WAY == "two_minor" && GC.gc(false)
    return PythonCall.GC.gc()
end

const START = Ref(Base.gc_num())

"Return whether the run is over."
function measure(number, loss)
    number == 0 && (meter.start_clock(); START[] = Base.gc_num())
    number > 0 && number % (STEPS ÷ 10) == 0 || return false
    meter.tick()
    number == STEPS || pyconvert(Bool, meter.runs_away()) || return false
    spent = Base.GC_Diff(Base.gc_num(), START[])
    meter.report(number, loss, spent.total_time / 1.0e9; fulls = spent.full_sweep)
    return true
end

meter = pyimport("benchmarks.governor.workloads").Meter()
@eval for number in (1 - WARM_UP):STEPS
    loss = $(
        FORM == "function" ? :(train_step(number + WARM_UP)) : :(@step number + WARM_UP)
    )
    care()
    measure(number, loss) && break
end
