"""Julia's optimisers as torch's kernels, on each device that is present."""

import copy
import itertools

import pytest
import torch
from children import EXAMPLES, UNOPTIMISED, need_julia_package, run_julia_tests, run_python
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import pybridge
from pybridge import JuliaError, JuliaOptimizer, Objective, seval
from pybridge._kernels.launches import COMPILE_FROM

NESTEROV = """
function (x, dx, state; lr)
    velocity = get!(() -> zero(x), state, "velocity")
    velocity .= 0.9f0 .* velocity .+ dx
    direction = dx .+ 0.9f0 .* velocity
    x .-= Float32(lr) .* direction
    return nothing
end
"""

MUON = """
using LinearAlgebra: norm
function (x, dx, state; lr)
    momentum = get!(() -> zero(x), state, "momentum")
    momentum .= 0.95f0 .* momentum .+ dx
    X = reshape(momentum, :, size(x, ndims(x))) / (norm(momentum) + 1f-7)
    for _ in 1:3
        S = X' * X
        X = 3.4445f0 * X + X * (2.0315f0 * S * S - 4.775f0 * S)
    end
    x .-= Float32(lr) .* reshape(X, size(x))
    return nothing
end
"""


def adamw():
    pybridge.include(EXAMPLES / "adamw.jl")
    return seval("adamw!")


def optimisers(rule):
    need_julia_package("Optimisers")
    return seval(f"import Optimisers; let O = Optimisers; {rule} end")


def network(device, dtype=torch.float32):
    torch.manual_seed(0)
    layers = (
        nn.Conv2d(2, 3, 2),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(12, 4),
        nn.Tanh(),
        nn.Linear(4, 1),
    )
    return nn.Sequential(*layers).to(device, dtype, memory_format=torch.channels_last)


def loss(model):
    weight = next(model.parameters())
    return (model(torch.linspace(-1, 2, 72).sin().view(4, 2, 3, 3).to(weight)) - 1).square().mean()


def train(model, optimizer, steps=6):
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    return {name: value.cpu() for name, value in model.state_dict().items()}


def trained(device, rule, dtype=torch.float32, **options):
    model = network(device, dtype)
    return train(model, JuliaOptimizer(model.parameters(), rule, **options))


def with_gradients(device, *sizes):
    parameters = [torch.ones(size, device=device, requires_grad=True) for size in sizes]
    for parameter in parameters:
        parameter.grad = torch.full_like(parameter, 0.5)
    return parameters


def peak_of_torchs_allocations(f, device):
    if device != "cpu":
        module = torch.get_device_module(device)
        module.reset_peak_memory_stats()
        before = module.memory_allocated()
        f()
        return module.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        f()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events), default=0)


@pytest.mark.slow
@pytest.mark.parametrize("script", ["torch_array.jl", "matrices.jl"])
def test_torch_array_agrees_with_array(device, script):
    run_julia_tests(script, device, flags=[UNOPTIMISED])


def test_a_hand_written_rule_equals_torchs(device):
    reference = network(device)
    expected = train(reference, torch.optim.AdamW(reference.parameters(), lr=0.01))
    model = network(device)
    optimizer = JuliaOptimizer(model.parameters(), adamw(), on_device=True, lr=0.01)
    torch.testing.assert_close(train(model, optimizer), expected)
    assert {state["mean"].device.type for state in optimizer.state.values()} == {device}
    assert "on_device" not in optimizer.param_groups[0]


@pytest.mark.parametrize("rule", [NESTEROV, MUON], ids=["nesterov", "muon"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rule_does_what_it_does_on_the_host(device, rule, dtype):
    results = [trained(device, seval(rule), dtype, lr=0.02, on_device=on) for on in (True, False)]
    torch.testing.assert_close(*results, atol=1e-4 if dtype == torch.float32 else 0.01, rtol=0)


@pytest.mark.ecosystem
@pytest.mark.parametrize(
    "rule",
    [
        "O.RAdam(0.01)",
        "O.Rprop()",
        "O.OAdam()",
        "O.Descent()",
        "O.OptimiserChain(O.AccumGrad(2), O.Nesterov(0.1))",
        "O.OptimiserChain(O.ClipNorm(0.1), O.Momentum(0.1))",
    ],
)
def test_an_optimisers_rule_does_what_it_does_on_the_host(device, rule):
    results = [trained(device, optimisers(rule), on_device=on) for on in (True, False)]
    torch.testing.assert_close(*results)


@pytest.mark.ecosystem
def test_parameters_that_share_memory_or_missed_a_step_are_not_bundled(device):
    def run(on_device):
        parameters = with_gradients(device, 3, 4, 5, 3, 5000)
        parameters[3].data = parameters[0].data
        optimizer = JuliaOptimizer(parameters, optimisers("O.Adam(0.1)"), on_device=on_device)
        for step in range(4):
            parameters[1].grad = None if step == 1 else torch.full_like(parameters[1], step)
            optimizer.step()
        return parameters

    torch.testing.assert_close(run(True), run(False))


def test_an_objective_trains_on_its_models_device(device):
    pybridge.include(EXAMPLES / "adam.jl")
    model, reference = network(device), network(device)
    with Objective(model, loss, on_device=True) as objective:
        assert objective.parameters.device.type == device
        assert seval("obj -> obj.gradient isa PyBridge.TorchArray")(objective)
        step = seval("adam_for")(objective, 0.01)
        for _ in range(6):
            objective()
            step()
    train(reference, torch.optim.Adam(reference.parameters(), lr=0.01))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_a_compiled_step_leaves_the_update_alone(device):
    graphs = []
    parameters = with_gradients(device, 3)
    optimizer = JuliaOptimizer(parameters, seval("(x, dx) -> x .-= 3 .* dx"), on_device=True)
    torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph)()
    assert parameters[0].tolist() == [-0.5] * 3
    assert not any("as_strided" in graph.code for graph in graphs)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


def test_an_update_reads_no_value_unless_the_rule_reduces(device):
    def operations(rule):
        optimizer = JuliaOptimizer(with_gradients(device, 5, (2, 3)), rule, on_device=True, lr=0.1)
        with Operations() as seen:
            optimizer.step()
            optimizer.step()
        return seen.names

    reads = {"_local_scalar_dense", "item", "_to_copy", "equal"}
    assert "sqrt" in operations(adamw()) and not reads & operations(adamw())
    assert reads & operations(seval("(x, dx; lr) -> x .-= sum(dx)"))


def test_an_update_runs_on_a_device_with_no_data():
    parameters = with_gradients("meta", 5, (2, 3), 10**10)
    optimizer = JuliaOptimizer(parameters, adamw(), on_device=True)
    optimizer.step()
    optimizer.step()
    assert [(s["steps"], s["mean"].is_meta) for s in optimizer.state.values()] == [(2, True)] * 3


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ("x[1] = 0", "scalar indexing"),
        ("x .= gcd.(x, 2)", "gcd"),
        ("x .= cumsum(x; dims = 1)", "cumsum"),
    ],
)
def test_what_cannot_be_traced_changes_no_weight_and_no_state(device, fault, named):
    rule = seval(f"""
        function (x, dx, state)
            state["m"] = dx ./ sum(dx)
            x .-= dx
            ndims(x) == 2 && ({fault})
            return nothing
        end""")
    parameters = with_gradients(device, 3, (2, 2))
    optimizer = JuliaOptimizer(parameters, rule, on_device=True)
    with pytest.raises(JuliaError, match=named):
        optimizer.step()
    assert all(p.eq(1).all() for p in parameters) and not any(optimizer.state.values())


@pytest.mark.parametrize("size", [4, 2**19])
def test_state_is_its_own_copy_and_a_rules_own_arrays_live_on(device, size):
    rule = seval("""
        let kept = Ref{Any}(nothing)
            function (x, dx, state)
                kept[] = kept[] === nothing ? dx .+ 0 : (kept[] .+= 1)
                get!(state, "first", kept[])
                get!(state, "gradient", dx)
                haskey(state, "a") || (state["a"] = state["b"] = dx .* 2)
                return nothing
            end
        end""")
    parameters = with_gradients(device, size, size)
    optimizer = JuliaOptimizer(parameters, rule, on_device=True)
    optimizer.step()
    parameters[0].grad.zero_()
    optimizer.step()
    first, second = optimizer.state.values()
    first["a"].zero_()
    found = first["first"], second["first"], first["gradient"], first["b"]
    assert [tensor.unique().item() for tensor in found] == [0.5, 1.5, 0.5, 1]


def test_an_eager_update_has_no_whole_temporaries(device):
    parameters = with_gradients(device, 2**23)
    optimizer = JuliaOptimizer(parameters, seval(NESTEROV), on_device=True, lr=0.1)
    with torch.compiler.set_stance("force_eager"):
        first = peak_of_torchs_allocations(optimizer.step, device)
        later = peak_of_torchs_allocations(optimizer.step, device)
    assert 1 <= first / parameters[0].nbytes < 1.05 and later < 0.05 * parameters[0].nbytes
    assert parameters[0].unique().item() == pytest.approx(1 - 0.1 * (0.95 + 1.355))


@pytest.mark.slow
def test_one_kernel_serves_every_rate_step_and_size(device):
    from torch._dynamo.utils import counters

    if device == "sim":
        pytest.skip("Inductor writes no code for the simulated device")
    sizes = COMPILE_FROM, (300, 301), (3, 5, 7), 9
    parameters, reference = with_gradients(device, *sizes), with_gradients(device, *sizes)
    ours = JuliaOptimizer(parameters, adamw(), on_device=True, lr=0.1)
    theirs = torch.optim.AdamW(reference)
    before = counters["stats"]["unique_graphs"]
    for rate in (0.1, 0.9, 0.0, 1.0, 0.999):
        for optimizer in (ours, theirs):
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
        assert counters["stats"]["unique_graphs"] == before + 1
    torch.testing.assert_close(parameters, reference)
    assert peak_of_torchs_allocations(ours.step, device) < 0.05 * parameters[0].nbytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "notices"),
    [({"CXX": "no-such-compiler"}, 1), ({"TORCH_COMPILE_DISABLE": "1"}, 0)],
)
def test_with_no_compiler_it_is_right_and_says_so_unless_asked_for(tmp_path, variables, notices):
    code = """
        import torch, pybridge
        x = torch.ones(2**17, requires_grad=True)
        x.grad = torch.ones_like(x)
        rule = pybridge.seval("(x, dx) -> x .-= abs2.(dx .+ 1) ./ 8")
        optimizer = pybridge.JuliaOptimizer([x], rule, on_device=True)
        optimizer.step()
        optimizer.step()
        assert not x.any()
    """
    done = run_python(code, env=variables | {"TORCHINDUCTOR_CACHE_DIR": tmp_path})
    assert done.stderr.count("run unfused") == done.stderr.count("compiling an update") == notices


@pytest.mark.parametrize("first", [True, False])
def test_a_checkpoint_moves_between_the_host_and_the_device(device, first):
    model = network(device)
    before = JuliaOptimizer(model.parameters(), adamw(), on_device=first, lr=0.01)
    after = JuliaOptimizer(model.parameters(), adamw(), on_device=not first)
    train(model, before, 3)
    after.load_state_dict(before.state_dict())
    assert all(s["mean"].device.type == ("cpu" if first else device) for s in after.state.values())
    torch.testing.assert_close(train(model, after, 3), trained(device, adamw(), lr=0.01))


def test_torchs_distributed_checkpoint_resumes_it_and_refuses_anothers(device):
    from torch.distributed.checkpoint import state_dict as dcp

    model = network(device)
    optimizer = JuliaOptimizer(model.parameters(), adamw(), lr=0.01)
    train(model, optimizer, 3)
    for flat in (False, True):
        options = dcp.StateDictOptions(flatten_optimizer_state_dict=flat)
        saved = dcp.get_optimizer_state_dict(model, optimizer, options=options)
        twin = copy.deepcopy(model)
        twin.zero_grad()
        resumed = JuliaOptimizer(twin.parameters(), adamw(), on_device=True, lr=1.0)
        dcp.set_optimizer_state_dict(twin, resumed, saved, options=options)
        torch.testing.assert_close(train(twin, resumed, 3), trained(device, adamw(), lr=0.01))
    twin.zero_grad()
    other = dcp.get_optimizer_state_dict(twin, torch.optim.RMSprop(twin.parameters()))
    with pytest.raises(ValueError, match="square_avg"):
        dcp.set_optimizer_state_dict(twin, resumed, other)
    adams = dcp.get_optimizer_state_dict(twin, torch.optim.Adam(twin.parameters()))
    dcp.set_optimizer_state_dict(twin, resumed, adams)
    with pytest.raises(RuntimeError, match="exp_avg"):
        train(twin, resumed, 1)
