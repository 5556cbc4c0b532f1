# `resume.jl first FOLDER` trains, saves half way and trains on. `resume.jl second FOLDER` goes on from
# what was saved, and must end with the same bits. A third argument, `Optimisers`, uses that package.

using PyBridge, Random, Serialization

const STAGE, FOLDER = ARGS
const torch = PyBridge.pyimport("torch")

if "Optimisers" in ARGS
    using Optimisers
    const RULE = OptimiserChain(ClipNorm(1.0), AdamW(0.01))
    new_state(weights) = Optimisers.setup(RULE, weights)
    update!(state, weights, gradient) = Optimisers.update!(state, weights, gradient)
    const CASES = (
        (:parameters, :gradient, "float32", (;)),
        (:parameters, :gradient, "float32", (; on_device = true)),
        (:named_parameters, :named_gradients, "float16", (;)),
        (:named_parameters, :named_gradients, "bfloat16", (; dtype = Float32)),
        (:named_parameters, :named_gradients, "float32", (; on_device = true)),
    )
else
    new_state(weights) = (velocity = zero(weights); (; velocity, same = velocity))
    function update!(state, weights, gradient)
        state.velocity .= 0.9f0 .* state.velocity .+ gradient .+ randn!(similar(gradient))
        return weights .-= 0.001f0 .* state.same
    end
    const CASES = (
        (:parameters, :gradient, "bfloat16", (; dtype = Float32)),
        (:parameters, :gradient, "float32", (; on_device = true)),
    )
end

function network(dtype)
    (; nn) = torch
    layers = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Dropout(0.3), nn.Conv2d(3, 1, 2)
    return nn.Sequential(layers...).to(dtype; memory_format = torch.channels_last)
end

function train!(obj, state, weights, gradient)
    @scope for _ in 1:4
        obj(randn(Float32, 4, 4, 2, 5))
        update!(state, getproperty(obj, weights), getproperty(obj, gradient))
    end
end

for (number, (weights, gradient, type, options)) in enumerate(CASES)
    file, dtype = joinpath(FOLDER, string(number)), getproperty(torch, Symbol(type))
    model = network(dtype)
    obj = Objective(model, (model, x) -> model(x.to(dtype)).square().mean(); options...)
    if STAGE == "first"
        state = new_state(getproperty(obj, weights))
        train!(obj, state, weights, gradient)
        PyBridge.sync!(obj)
        torch.save((model.state_dict(), torch.get_rng_state()), "$file.pt")
        serialize("$file.jls", (Array(obj.parameters), state, copy(Random.default_rng())))
    else
        tensors, torch_rng = torch.load("$file.pt")
        parameters, state, rng = deserialize("$file.jls")
        model.load_state_dict(tensors)
        obj.parameters .= parameters
        torch.set_rng_state(torch_rng)
        copy!(Random.default_rng(), rng)
    end
    before = Array(obj.parameters)
    train!(obj, state, weights, gradient)
    result = Array(obj.parameters), PyBridge.evaluate(obj, ones(Float32, 4, 4, 2, 1))
    @assert all(isfinite, first(result)) && first(result) != before
    STAGE == "first" ?
        serialize("$file.end", result) :
        @assert result == deserialize("$file.end") "case $number differs"
    close(obj)
end
