# Find the largest eigenvalues of pretrained distilgpt2's Hessian, over several batches of a text
# file. In a project with PyBridge and KrylovKit:
#
#     PYBRIDGE_PYTHON=.venv/bin/python julia --project examples/eigenvalues.jl TEXT [count] [batches]

using KrylovKit, Printf, PyBridge

PyBridge.pyimport("sys").path.insert(0, @__DIR__)
const language = PyBridge.pyimport("language")

function top_eigenvalues(path, count = "3", batch_count = "4")
    wanted, text = parse(Int, count), language.Text(path, 64, 2)
    batches = [(text.batch(index),) for index in 1:parse(Int, batch_count)]
    obj = Objective(language.load_model().eval(), language.loss)
    H = PyBridge.hessian(obj; batches)
    println(H)

    # The gradient is a better start than noise, of which almost all lies in flat directions.
    obj(; batches)
    # The solver keeps `krylovdim` vectors, each of the model's size.
    values, _, info = eigsolve(
        H,
        obj.gradient,
        wanted,
        :LR;
        issymmetric = true,
        krylovdim = 2wanted + 8,
        tol = 1,
        eager = true,
    )
    for i in 1:wanted
        @printf("eigenvalue %d: %.0f\n", i, values[i])
    end
    println(info.numops, " products")
    return close(obj)
end

if !(1 <= length(ARGS) <= 3)
    println(stderr, "Name a text file: eigenvalues.jl TEXT [count] [batches]")
    exit(2)
end
top_eigenvalues(ARGS...)
