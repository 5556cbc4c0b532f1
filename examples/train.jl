# Train the UNet from Julia:
#
#     PYBRIDGE_PYTHON=.venv/bin/python julia --project=julia examples/train.jl [steps] [size]
#
# In a project that also has PythonCall, PyBridge shares PythonCall's interpreter.

Base.find_package("PythonCall") === nothing || @eval using PythonCall
using PyBridge

include("adam.jl")

function train(steps = 200, size = 32)
    PyBridge.pyimport("sys").path.insert(0, @__DIR__)
    unet = PyBridge.pyimport("unet")
    progress = PyBridge.pyimport("tqdm").tqdm(total = steps)

    obj = Objective(unet.new_model(), unet.loss)
    adam = Adam(obj.parameters; rate = 0.01)
    loss = NaN
    @scope for index in 0:(steps - 1)
        scans, masks = unet.volumes(index, size) # released when this iteration ends
        loss = obj(scans, masks)
        step!(adam, obj.parameters, obj.gradient)
        progress.set_postfix(; loss, refresh = false)
        progress.update()
    end
    progress.close()
    close(obj)
    return loss
end

println("final loss: ", train(parse.(Int, ARGS)...))
