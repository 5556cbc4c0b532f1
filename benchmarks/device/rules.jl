# Every rule of Optimisers.jl, on a `TorchArray` and on an `Array`.

using Optimisers
using Random: Xoshiro

const RULES = [
    Descent(),
    Momentum(),
    Nesterov(),
    RMSProp(),
    RMSProp(; centred = true),
    Rprop(),
    Adam(),
    Lion(),
    RAdam(),
    AdaMax(),
    OAdam(),
    AdaGrad(),
    AdaDelta(),
    AMSGrad(),
    NAdam(),
    AdamW(; lambda = 0.1),
    AdamW(; lambda = 0.01, couple = false),
    AdaBelief(),
    WeightDecay(),
    SignDecay(),
    ClipGrad(0.01),
    ClipNorm(0.1),
    AccumGrad(3),
    MixedPrecision(Float64, Adam()),
    OptimiserChain(WeightDecay(), ClipNorm(1), AccumGrad(2), Adam()),
    OptimiserChain(WeightDecay(), ClipNorm(1, 3), Descent()),
]

"""
The largest difference between the weights, relative to the largest, after 20 steps. The
`Array` has elements of type `Reference`.
"""
function distance_from_array(rule, there, T = Float32, size = (7, 5); Reference = T)
    generator = Xoshiro(1)
    start = randn(generator, T, size)
    ours, theirs = Reference.(start), there(start)
    states = Optimisers.setup(rule, ours), Optimisers.setup(rule, theirs)
    for _ in 1:20
        gradient = randn(generator, T, size)
        Optimisers.update!(states[1], ours, Reference.(gradient))
        PyBridge.@scope (Optimisers.update!(states[2], theirs, there(gradient)); nothing)
    end
    return maximum(abs, Array(theirs) - ours) / maximum(abs, ours)
end
