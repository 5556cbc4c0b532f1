# Minimise Rosenbrock's function, computed by torch, with Optim.jl's L-BFGS. In a project with
# PyBridge and Optim:
#
#     PYBRIDGE_PYTHON=.venv/bin/python julia --project examples/lbfgs.jl
#
# Under `torchrun --no-python julia ...` each rank takes the same steps.

using Optim, PyBridge

const torch = PyBridge.pyimport("torch")

function rosenbrock(model)
    x, y = model.point.unbind()
    return y.sub(x.square()).square().mul(100).add(x.sub(1).square())
end

model = torch.nn.Module()
model.point = torch.nn.Parameter(lend([-1.2, 1.0]))

obj = Objective(model, rosenbrock)
result = optimize(
    Optim.NLSolversBase.only_fg!(PyBridge.fg!(obj)),
    copy(obj.parameters),
    LBFGS(),
)
obj.parameters .= Optim.minimizer(result) # the last point tried may not be the best
close(obj)

println("minimum at ", convert(Vector{Float64}, model.point))
println("final loss: ", Optim.minimum(result))
