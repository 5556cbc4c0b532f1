# Train the physics-informed network of poisson.py by Levenberg-Marquardt, and by Optim.jl's L-BFGS
# for the same time. In a project with PyBridge and Optim:
#
#     PYBRIDGE_PYTHON=.venv/bin/python julia --project examples/levenberg_marquardt.jl [seconds]

using LinearAlgebra, Optim, Printf, PyBridge

PyBridge.pyimport("sys").path.insert(0, @__DIR__)
const poisson = PyBridge.pyimport("poisson")

"Each step solves the linear problem with a damping λ, which rises until the loss falls."
function levenberg_marquardt!(obj, batch, seconds)
    deadline, λ, steps = time() + seconds, 1.0, 0
    @scope while time() < deadline
        operator = PyBridge.jacobian(obj, poisson.residuals, batch...)
        J, r, start = Matrix(operator), operator.value, Array(obj.parameters)
        normal, slope = Symmetric(J' * J), J' * r
        while true
            obj.parameters .= start .- (normal + λ * I) \ slope
            PyBridge.evaluate(obj, batch...) < sum(abs2, r) / length(r) && break
            (λ *= 4) > 1.0e12 && (obj.parameters .= start; return steps) # it has converged
        end
        λ, steps = λ / 3, steps + 1
    end
    return steps
end

function lbfgs!(obj, batch, seconds)
    problem = Optim.NLSolversBase.only_fg!(PyBridge.fg!(obj, batch...))
    options = Optim.Options(time_limit = seconds, iterations = typemax(Int), g_abstol = 0.0)
    result = optimize(problem, Array(obj.parameters), LBFGS(m = 50), options)
    obj.parameters .= Optim.minimizer(result)
    return Optim.iterations(result)
end

function train(method!, seconds)
    model, batch = poisson.new_model(), poisson.points()
    obj = Objective(model, poisson.loss)
    steps = method!(obj, batch, seconds)
    loss = PyBridge.evaluate(obj, batch...)
    close(obj)
    return steps, loss, poisson.error(model)
end

seconds = parse(Float64, get(ARGS, 1, "10"))
println("method                steps      loss     error")
for (name, method!) in ("Levenberg-Marquardt" => levenberg_marquardt!, "L-BFGS" => lbfgs!)
    train(method!, 0.5) # so that compiling takes none of its time
    @printf("%-20s %6d %9.1e %9.1e\n", name, train(method!, seconds)...)
end
