# Fine-tune distilgpt2 on a text file. In a project with PyBridge and PythonCall:
#
#     julia --project examples/finetune.jl TEXT [steps] [folder in which to save the model]

using PythonCall, PyBridge

include("adamw.jl")

function finetune(path, steps = "30", folder = nothing)
    pyimport("sys").path.insert(0, @__DIR__)
    language = pyimport("language")
    text = language.Text(path)
    model = language.load_model().to(language.default_device())

    obj = Objective(model, language.loss)
    step! = adamw_for(obj; lr = 5.0e-5)
    println("held-out loss at the start: ", PyBridge.evaluate(obj, text.held_out))
    progress = pyimport("tqdm").trange(parse(Int, steps))
    @scope for index in progress
        obj(text.batch(index))
        step!()
        progress.set_postfix(; perplexity = obj.metrics["perplexity"], refresh = false)
    end
    loss = PyBridge.evaluate(obj, text.held_out)
    close(obj)
    folder === nothing || text.save(model, folder)
    return loss
end

if !(1 <= length(ARGS) <= 3)
    println(stderr, "Name a text file: finetune.jl TEXT [steps] [folder]")
    exit(2)
end
println("final loss: ", finetune(ARGS...))
