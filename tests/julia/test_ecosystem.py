"""Julia's optimisers and AD, each against the real package."""

import re
import sys

import pytest
import torch
from children import (
    EXAMPLES,
    ROOT,
    UNOPTIMISED,
    final_loss,
    need_julia_package,
    project_with,
    run,
    run_julia,
    run_julia_tests,
    run_python,
)

pytestmark = pytest.mark.ecosystem


@pytest.mark.slow
def test_optim_and_optimisers():
    run_julia_tests(
        "ecosystem/optim.jl", flags=[UNOPTIMISED], env=project_with("Optim", "Optimisers")
    )


@pytest.mark.slow
def test_optim_and_optimisers_on_torch_arrays(device):
    packages = project_with("Optim", "Optimisers")
    run_julia_tests("ecosystem/torch_array.jl", device, flags=[UNOPTIMISED], env=packages)


@pytest.mark.slow
def test_krylov_and_krylovkit(device):
    packages = project_with("Krylov", "KrylovKit")
    run_julia_tests("ecosystem/krylov.jl", device, flags=[UNOPTIMISED], env=packages)


@pytest.mark.slow
def test_lux_and_zygote():
    packages = project_with("ChainRulesCore", "Lux", "Optimisers", "Zygote")
    run_julia_tests("ecosystem/lux.jl", env=packages)


@pytest.mark.slow
def test_nested_values_and_component_arrays():
    packages = project_with("ChainRulesCore", "ComponentArrays", "Lux", "Zygote")
    run_julia_tests("ecosystem/nested.jl", flags=[UNOPTIMISED], env=packages)


@pytest.mark.slow
@pytest.mark.parametrize("beside", [[], ["Lux"]], ids=["alone", "beside Lux"])
def test_flux_and_functors(beside):
    packages = project_with("Flux", "Functors", *beside)
    run_julia_tests("ecosystem/flux.jl", *beside, flags=[UNOPTIMISED], env=packages)


@pytest.mark.parametrize(
    ("script", "packages", "bound"),
    [("optimisers.jl", ["Optimisers"], 0.3), ("lbfgs.jl", ["Optim"], 1e-12)],
)
@pytest.mark.slow
def test_example(script, packages, bound):
    assert final_loss(run_julia(EXAMPLES / script, env=project_with(*packages))) < bound


@pytest.mark.slow
def test_both_methods_solve_poissons_equation():
    done = run_julia(EXAMPLES / "levenberg_marquardt.jl", 10, env=project_with("Optim"))
    rows = [line.split() for line in done.stdout.splitlines()[1:]]
    assert [row[0] for row in rows] == ["Levenberg-Marquardt", "L-BFGS"]
    assert all(float(row[-1]) < 0.5 for row in rows)  # from 1, on however slow a machine


@pytest.mark.slow
def test_the_top_eigenvalue_of_a_pretrained_model():
    pytest.importorskip("transformers")
    import language

    script = EXAMPLES / "eigenvalues.jl"
    printed = run_julia(script, ROOT / "LICENSE", 1, 1, env=project_with("KrylovKit")).stdout
    # The power method, in torch alone.
    model, tokens = language.load_model().eval(), language.Text(ROOT / "LICENSE", 64, 2).batch(1)
    weights = list(model.parameters())
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        loss = language.loss(model, tokens)[0]
    v = gradient = torch.autograd.grad(loss, weights, create_graph=True)
    for _ in range(25):
        length = torch.nn.utils.get_total_norm(v).item()
        v = [part.detach() / length for part in v]
        v = torch.autograd.grad(gradient, weights, v, retain_graph=True)
    assert float(re.search(r"eigenvalue 1: (.*)", printed)[1]) == pytest.approx(length, rel=0.01)


@pytest.mark.slow
def test_differentiable_takes_its_pullback_from_the_loaded_ad():
    need_julia_package("Zygote")
    need_julia_package("ChainRulesCore")
    run_python("""
        import torch
        from torch.autograd import gradcheck
        from pybridge import differentiable, seval, stats

        x, w = (torch.randn(shape).double().requires_grad_() for shape in [(4, 3), (3, 2)])
        cube = seval('''
            using ChainRulesCore
            cube(x) = x .^ 3
            function ChainRulesCore.rrule(::typeof(cube), x)
                return cube(x), dy -> (NoTangent(), @thunk 3 .* dy .* x .^ 2)
            end
            cube
        ''')
        assert gradcheck(differentiable(cube), x)

        pair = seval('''
            pair(p; k) = (; a = k .* p[1], b = nothing)
            function ChainRulesCore.rrule(::typeof(pair), p; k)
                back(dy) = (NoTangent(), Tangent{typeof(p)}(k .* dy.a, ZeroTangent()))
                return pair(p; k), back
            end
            pair
        ''')
        assert gradcheck(lambda x, w: differentiable(pair)((x, w), k=3).a, (x, w))

        seval("using Zygote")
        for code in ["tanh.(w * x) .^ n", "sum(abs2, x) * n", "(w * x, x[2, 3])"]:
            assert gradcheck(differentiable(seval("(x, w, n) -> " + code)), (x, w, 2)), code

        # Zygote keeps the gradient of a dict apart, and `gradcheck` runs each pullback many times.
        f = differentiable(seval('''
            (d; w, n) -> Dict("a" => (w * d["x"][1], nothing), "b" => sum(d["x"][1] .^ n))
        '''))
        parts = lambda y: (y["a"][0], y["b"])
        assert gradcheck(lambda x, w: parts(f({"x": [x]}, w=w, n=2)), (x, w))

        # Each sample has a pullback of its own.
        cube = differentiable(seval("x -> sum(x .^ 3)"))
        torch.testing.assert_close(torch.vmap(torch.func.grad(cube))(x), 3 * x**2)

        # The gradient belongs to the draw that the forward pass made.
        y = differentiable(seval("x -> x .* rand(size(x)...)"))(x)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y / x)
        assert stats()["borrowed"] == 0
    """)


def test_juliacalls_own_values_are_accepted():
    need_julia_package("Optimisers")
    code = """
        import torch, pybridge
        pybridge.seval("using Optimisers")
        from juliacall import Main

        x = torch.ones(2, requires_grad=True)
        double = pybridge.differentiable(Main.seval("x -> 2x"), Main.seval("(dy, x) -> (2dy,)"))
        double(x).sum().backward()
        pybridge.JuliaOptimizer([x], Main.Descent(0.25)).step()
        assert x.tolist() == [0.5, 0.5]
    """
    run_python(code, host="juliacall")


@pytest.mark.slow
def test_a_missing_package_fails_this_suite(tmp_path):
    command = [sys.executable, "-m", "pytest", "--no-skips", __file__, "-k", "test_lux_and_zygote"]
    env = {"JULIA_PROJECT": tmp_path, "JULIA_DEPOT_PATH": tmp_path}
    done = run(command, env=env, cwd=ROOT, status=1)
    assert "ChainRulesCore is not in the active Julia project" in done.stdout


@pytest.mark.parametrize("staged", ["false", "true"])
def test_pythoncalls_own_calls_see_the_newest_weights(staged):
    code = f"""
    using PythonCall, PyBridge
    model = pyimport("torch").nn.Linear(1, 1)
    obj = Objective(model, model -> model.bias.sum(); staged = {staged})
    x = obj.parameters
    x .= 5
    print(model.bias.item(), ' ')
    model.bias.data.clamp_(; max = 2)
    print(x[2], ' ')
    pyexec("f(); print(model.bias.item())", Main, (; model, f = () -> (x[2] = 7; nothing)))
    """
    assert run_julia(UNOPTIMISED, "-e", code, host="pythoncall").stdout.split() == [
        "5.0",
        "2.0",
        "7.0",
    ]
