# A model whose weights outweigh its activations, under `govern!`: `dlpack_loop.jl FORM`.

using PythonCall, DLPack, Optimisers, PyBridge
using Test

const FORM = ARGS[1]
const STEPS = 40
const GRADIENTS = 4 * 4 * 2048^2 # bytes

torch = pyimport("torch")
torch.set_num_threads(1)
model = torch.nn.Sequential((torch.nn.Linear(2048, 2048) for _ in 1:4)...)
parameters = collect(model.parameters())
weights = [from_dlpack(p.detach()) for p in parameters]
state = Optimisers.setup(Descent(1.0f-3), weights)
host_use = PyBridge.pyimport("pybridge._governor.readings").host_use

copy_all = pyeval("lambda model: [p.grad.clone() for p in model.parameters()]", Main)

function tensors()
    FORM == "copied" && return copy_all(model)
    return (FORM == "cloned_one_by_one" ? p.grad.clone() : p.grad for p in parameters)
end

macro step()
    return quote
        model.zero_grad()
        loss = model(torch.ones(8, 2048)).square().mean()
        loss.backward()
        gradients = [from_dlpack(g) for g in tensors()]
        allocated = first(host_use(0))
        Optimisers.update!(state, weights, gradients)
        (pyconvert(Float64, loss.item()), allocated)
    end
end

@noinline train_step() = @step

@test PyBridge.govern!()
train_step()
PyBridge.reclaim()
before, start = first(host_use(0)), Base.gc_num() # with one set of gradients
results = []
@eval for _ in 1:STEPS
    push!(results, $(FORM == "top" ? :(@step) : :(train_step())))
end

@testset "$FORM" begin
    @test results[end][1] < results[1][1]
    # The loop at top level still roots the last step's arrays when the next begins.
    most = (FORM == "function" ? 0.5 : 1.5) * GRADIENTS
    # Many heavy calls draw collections into the step. Then only the allowance is promised, once
    # for young garbage and once for old.
    FORM == "cloned_one_by_one" && (most += 2 * 256 * 2^20)
    @test maximum(last, results[10:end]) - before < most
    @test Base.GC_Diff(Base.gc_num(), start).full_sweep <= STEPS ÷ 8
end
