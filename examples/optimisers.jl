# Train the UNet with Optimisers.jl, on micro-batches. In a project with PyBridge and Optimisers:
#
#     PYBRIDGE_PYTHON=.venv/bin/python julia --project examples/optimisers.jl

using Optimisers, PyBridge

function train(steps, size)
    PyBridge.pyimport("sys").path.insert(0, @__DIR__)
    unet = PyBridge.pyimport("unet")

    obj = Objective(unet.new_model(), unet.loss)
    state = Optimisers.setup(OptimiserChain(ClipNorm(1.0), AdamW(0.02)), obj.parameters)
    loss = NaN
    @scope for step in 1:steps
        loss = PyBridge.accumulate!(obj, (unet.volumes(2step + part, size) for part in 0:1))
        Optimisers.update!(state, obj.parameters, obj.gradient)
    end
    close(obj)
    return loss
end

println("final loss: ", train(60, 8))
