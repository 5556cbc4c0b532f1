# Train MONAI's UNet to find grey and white matter in an MRI volume; `brain.py` credits the data.
# In a project with PyBridge and PythonCall:
#
#     julia --project examples/segment.jl [steps] [where the picture goes]

using PythonCall, PyBridge

include("adamw.jl")

function segment(steps = "300", picture = "build/segmentation.png")
    pyimport("sys").path.insert(0, @__DIR__)
    brain = pyimport("brain")
    data = brain.Brain()

    obj = Objective(brain.new_model(), brain.loss)
    step! = adamw_for(obj; lr = 3.0e-3)
    progress = pyimport("tqdm").trange(parse(Int, steps))
    @scope for index in progress
        progress.set_postfix(; loss = obj(data.batch(index)...), refresh = false)
        step!()
    end
    loss = PyBridge.evaluate(obj, data.held_out...; score = true)
    scores = obj.metrics
    close(obj)

    data.draw(lend(scores["found"]), picture)
    grey, white = (round(scores[tissue]; digits = 3) for tissue in ("grey", "white"))
    println("held-out Dice: grey $grey, white $white\npicture: $picture")
    return loss
end

println("final loss: ", segment(ARGS...))
