"""One trace, one program and one wait for many tensors, with the result of taking them in turn."""

import logging

import pytest
import torch
from every_mode import compiling
from test_on_device import NESTEROV, optimisers

from pybridge import JuliaError, JuliaOptimizer, Objective, _torch_private, seval
from pybridge._kernels import compiler, programs
from pybridge._optimizer import resident

SHAPES = [(3,), (4, 4), (5,), (), (4, 4), (2, 3), (0, 2), (3,), (2, 2, 2), (5000,), (1,), (1,)]


def trained(rule, device, shapes=SHAPES, dtype=torch.float32, scale=1, **options):
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(x, generator=generator).to(device, dtype) for x in shapes]
    optimizer = JuliaOptimizer(weights, rule, **options)
    for step in range(4):
        for i, weight in enumerate(weights):
            gradient = (scale * torch.randn(weight.shape, generator=generator)).to(weight)
            weight.grad = None if (step, i) == (1, 2) else gradient
        optimizer.step()
    return weights, [dict(optimizer.state[weight]) for weight in weights]


@pytest.fixture
def traces(monkeypatch):
    """How many units each attempt at a step had."""
    counts, kinds_of = [], resident.kinds_of

    def noting(parameters, *others):
        kinds = kinds_of(parameters, *others)
        counts.append(len({kinds.get(i, i) for i in range(len(parameters))}))
        return kinds

    monkeypatch.setattr(resident, "kinds_of", noting)
    return counts


def assert_as_on_the_host(code, device, shapes=SHAPES, dtype=torch.float32, **options):
    found = trained(seval(code), device, shapes, dtype, on_device=True, **options)
    expected = trained(seval(code), "cpu", shapes, dtype, **options)
    torch.testing.assert_close(found, expected, check_device=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_formula_is_traced_once_for_many_tensors(device, traces, dtype):
    assert_as_on_the_host(NESTEROV, device, [(3,)] * 40, dtype, lr=0.1, maximize=True)
    assert traces == [1] * 4


def test_a_formula_is_called_once(device, monkeypatch):
    made = []
    outline = resident.outline
    monkeypatch.setattr(resident, "outline", lambda x: made.append(x) or outline(x))
    trained(seval(NESTEROV), device, [(3,)] * 40, on_device=True, lr=0.1)
    assert len(made) == 2 * 40, "only the first step, which makes the state, takes each in turn"


@pytest.mark.ecosystem
def test_a_stock_rule_is_traced_once_whatever_the_axes(device, traces):
    shapes = [(2, 3), (3,), (0, 2), (2, 2, 2), (5000,), (1, 1)]
    found = trained(optimisers("O.AdamW(0.1, (0.9, 0.99), 0.1)"), device, shapes, on_device=True)
    assert traces == [2] + [1] + [2] * 2, "one for the empty tensor, unless it has no gradient"
    expected = trained(optimisers("O.AdamW(0.1, (0.9, 0.99), 0.1)"), "cpu", shapes)
    torch.testing.assert_close(found, expected, check_device=False)


FORMULAS = [
    't = state["t"] = get(state, "t", 0) + 1; x .-= dx ./ t',
    "x .-= ndims(x) .* dx .+ (x isa AbstractMatrix)",
    'x .-= get(state, "last", 0f0); state["last"] = copy(dx)',
    'x .-= get(state, "last", 0f0); state["last"] = 1f0 * dx; dx .= 0',
    "total = zero(x); total .+= dx; x .-= total",
    "x .-= ndims(x) == 2 ? dx * dx : dx",
    'm = get!(() -> fill!(similar(x), 0), state, "m"); axpby!(0.5, dx, 0.5, m); map!(-, x, x, m)',
    "x .-= dx .* fill!(similar(x, 1), 2)",
    "x .-= ndims(x) == 2 ? dx^2 : dx",
]
OTHERS = [
    "x .-= dx ./ max(1, length(x))",
    "x .-= dx .* sum(abs, dx) ./ 8",
    "x .-= dx .* sum(x.size; init = 0)",
    "x .-= dx .* (calls[] += 1)",
    "x .-= dx .* (count += 1)",
    "x .-= dx .* helper(x)",
    "x .-= dx .* rand(generator, Float32)",
    "x .-= dx .* try; x * x; 1; catch; 2 end",
]


@pytest.mark.parametrize("body", FORMULAS + OTHERS)
def test_any_rule_does_to_many_what_it_does_to_each(device, traces, body):
    code = f"""
    import Random; using LinearAlgebra: axpby!
    let calls = Ref(0), count = 0, generator = Random.Xoshiro(1), helper = a -> length(a) % 3
        (x, dx, state) -> ({body}; nothing)
    end"""
    shapes = [(3,), (2, 2), (3,), (2, 2), (5,), (1, 1)]
    if "x.size" in body and seval('VERSION < v"1.11"'):
        pytest.skip("an Array has no such field")
    if "x.size" in body or "try" in body:  # which a handle, or any matrix, does otherwise
        trained(seval(code), device, shapes, on_device=True)
    else:
        assert_as_on_the_host(code, device, shapes)
    assert bool(traces) == (body in FORMULAS)


def test_a_global_is_a_constant_only_while_it_is_a_number(device, traces):
    code = "(x, dx) -> (x .-= many_tensors_factor[] .* dx; nothing)"
    seval("many_tensors_factor = 0.5")
    assert_as_on_the_host(code, device)
    assert traces
    traces.clear()
    seval("many_tensors_factor = Ref(0.25)")
    assert_as_on_the_host(code, device)
    assert not traces


def test_a_formulas_error_is_that_of_its_parameter(device):
    with pytest.raises(JuliaError, match=r"\(3, 2\)") as caught:
        trained(seval("(x, dx) -> x .-= dx * dx"), device, [(2, 2), (2, 3)], on_device=True)
    assert "changed no weight" in caught.value.__notes__[-1]


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("left", [0, 64])
@pytest.mark.parametrize("freed", ["weights", "gradients"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_views_of_a_freed_storage_are_refused(device, dtype, freed, left, on_device):
    flat = {x: torch.ones(2**18, device=device, dtype=dtype) for x in ("weights", "gradients")}
    weights = [x.detach() for x in flat["weights"][32:].chunk(2)]
    for weight, gradient in zip(weights, flat["gradients"][32:].chunk(2), strict=True):
        weight.grad = gradient
    rule = seval("(x, dx) -> (x .-= 2f0 .* dx .* dx; nothing)")
    optimizer = JuliaOptimizer(weights, rule, on_device=on_device)
    optimizer.step()
    flat[freed].untyped_storage().resize_(left)
    with pytest.raises(Exception, match=r"has been freed|outside its storage") as caught:
        optimizer.step()
    assert "changed no weight" in caught.value.__notes__[-1]


@pytest.mark.parametrize("staged", [False, True])
def test_an_objectives_parts_are_not_bundled_past_their_hooks(staged, caplog):
    model = torch.nn.ParameterList([torch.ones(2**16), torch.ones(2**16)])
    with Objective(model, lambda model: sum(model).sum(), staged=staged) as obj:
        weights = list(obj.named_parameters.values())
        for weight in weights:
            weight.grad = torch.ones(2**16)
        rule = seval("(x, dx) -> (x .-= 2f0 .* dx .* dx; nothing)")
        JuliaOptimizer(weights, rule, on_device=True).step()
        assert [p.unique().tolist() for p in model] == [[-1], [-1]]
    assert "unfused" not in caplog.text


CHAINS = [
    "O.OptimiserChain(O.ClipNorm(1), O.Adam())",
    "O.OptimiserChain(O.WeightDecay(0.1), O.Momentum(), O.ClipNorm(0.01, 1))",
    "O.OptimiserChain(O.ClipNorm(1, Inf), O.ClipNorm(1), O.Descent())",
]


@pytest.mark.ecosystem
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
@pytest.mark.parametrize("chain", CHAINS)
def test_norms_that_are_taken_at_once_clip_as_on_the_host(device, chain, scale):
    shapes = [(3,), (4, 4), (3,), (900,)]
    found = trained(optimisers(chain), device, shapes, scale=scale, on_device=True)
    expected = trained(optimisers(chain), "cpu", shapes, scale=scale)
    torch.testing.assert_close(found, expected, check_device=False, rtol=1e-4, atol=1e-6)


@pytest.mark.ecosystem
@pytest.mark.simulated
def test_clipping_waits_once_and_a_bad_norm_changes_nothing(simulated):
    weights = [torch.zeros(16, device="sim") for _ in range(30)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    rule = optimisers("O.OptimiserChain(O.ClipNorm(1), O.Momentum(1, 0))")
    optimizer = JuliaOptimizer(weights, rule, on_device=True)
    with simulated.counting() as seen:
        optimizer.step()
    assert seen.waits == 1
    weights[20].grad.fill_(torch.nan)
    with pytest.raises(JuliaError, match="NaN"):
        optimizer.step()
    assert all(weight.tolist() == [-0.25] * 16 for weight in weights)


@pytest.mark.slow
def test_a_length_that_has_passed_the_guards_is_launched_without_them(monkeypatch):
    guarded, rule = [], seval("(x, dx; lr) -> x .-= lr .* dx .* dx .- 2 .* lr")
    compile = torch.compile

    def counting(*args, **options):
        compiled = compile(*args, **options)
        return lambda operands, scalars: (
            guarded.append(len(operands[0])) or compiled(operands, scalars)
        )

    monkeypatch.setattr(compiler.torch, "compile", counting)
    weights = [torch.zeros(n) for n in (5000, 6000, 5000)]
    optimizer = JuliaOptimizer(weights, rule, on_device=True, lr=0.0)
    with compiling(True):
        for rate in (1.0, 4.0):
            optimizer.param_groups[0]["lr"] = rate
            for i, weight in enumerate(weights):
                weight.grad = torch.full_like(weight, i)
            optimizer.step()
    assert guarded == [5000, 6000]
    assert [weight.unique().item() for weight in weights] == [10, 5, -10]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["error", "skip"])
def test_a_program_that_cannot_be_compiled_leaves_the_others_fused(monkeypatch, caplog, fault):
    """On a card with no bfloat16, Inductor skips a program that reads it, and fails on others."""
    from torch._dynamo.exc import SkipFrame

    inductor = _torch_private.inductor

    def choosy(graph, *others):
        if "tanh" in graph.code:
            raise SkipFrame("no such type") if fault == "skip" else RuntimeError("no such type")
        return inductor(graph, *others)

    monkeypatch.setattr(_torch_private, "inductor", choosy)
    programs._program.cache_clear()
    with compiling(True) as fused, caplog.at_level(logging.WARNING, "pybridge"):
        assert_as_on_the_host("(x, dx) -> x .-= tanh.(dx) .* 3", "cpu", [(9,)])
        assert not any("tanh" in {line.op for line in program.lines} for program in fused)
        assert_as_on_the_host("(x, dx) -> x .-= abs.(dx) .* 3", "cpu", [(9,)])
    programs._program.cache_clear()
    assert any("abs" in {line.op for line in program.lines} for program in fused)
    assert caplog.text.count("failed on one update") == (fault == "error")
