"""The way through the host: right for any layout, with few waits, in a fixed amount of memory."""

import math
import random

import pytest
import torch
from children import run_python
from every_mode import compiling
from test_on_device import NESTEROV, optimisers
from torch import nn

import pybridge
from pybridge import JuliaError, JuliaOptimizer, Objective, seval
from pybridge._memory import drop_idle_rings, pipeline
from pybridge._memory.transfer import copy_all
from pybridge._optimizer import offload, resident, stepper

BUCKET = 2**13
DTYPES = torch.float32, torch.float64, torch.float16, torch.bfloat16


@pytest.fixture
def small_buckets(monkeypatch):
    drop_idle_rings()
    monkeypatch.setattr(pipeline, "BUCKET_BYTES", BUCKET)
    yield
    drop_idle_rings()


@pytest.fixture
def always_traced(monkeypatch):
    monkeypatch.setattr(stepper, "TRACE_FROM", 0)
    monkeypatch.setattr(stepper, "COMPILE_FROM", 0)


def random_tensors(seed, device):
    """Empty, tiny and of several buckets; packed, permuted and with gaps."""
    choose, generator, tensors = random.Random(seed), torch.Generator().manual_seed(seed), []
    for _ in range(12):
        shape = choose.choice([(), (0, 3), (1,), (7,), (700,), (5000,), (70, 90), (2, 3, 900)])
        tensor = torch.randn(shape, generator=generator).to(device, choose.choice(DTYPES))
        if tensor.ndim > 1 and choose.random() < 0.5:
            tensor = choose.choice([tensor.transpose(0, -1), tensor[..., ::2]])
        tensors.append(tensor)
    return tensors


@pytest.mark.no_julia
@pytest.mark.parametrize("seed", range(6))
def test_a_copy_of_any_layout_arrives_whole(accelerator, small_buckets, seed):
    sources, expected = random_tensors(seed, accelerator), random_tensors(seed, "cpu")
    copies = [torch.empty_like(x, device="cpu", dtype=torch.float64) for x in sources]
    copy_all(zip(copies, sources, strict=True))
    torch.testing.assert_close(copies, expected, rtol=0, atol=0, check_dtype=False)
    kept = [x.clone() for x in sources]  # which the device has yet to read
    copy_all(zip(sources, [x.neg_() for x in copies], strict=True))
    for copy in copies:
        copy.zero_()  # The host's end is free at once.
    torch.testing.assert_close([-x.cpu() for x in sources], expected, rtol=0, atol=0)
    torch.testing.assert_close([x.cpu() for x in kept], expected, rtol=0, atol=0)


def trained(seed, device, rule, **options):
    weights = [x.requires_grad_() for x in random_tensors(seed, device)]
    groups = [{"params": weights[:5]}, {"params": weights[5:], "maximize": True}]
    optimizer = JuliaOptimizer(groups, rule, lr=0.125, **options)
    for step in range(3):
        optimizer.zero_grad()
        used = weights[step % 2 :]
        torch.autograd.backward(used, [(x.detach() * 0.5 + 1) for x in used])
        optimizer.step()
    # Julia's broadcast on an array with no axes gives a number, and a kernel's does not.
    states = [
        {
            k: v if v is None else torch.as_tensor(v, dtype=torch.float32)
            for k, v in optimizer.state[x].items()
        }
        for x in weights
    ]
    return [x.detach().cpu() for x in weights], states


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_a_function_gets_whole_parameters(accelerator, small_buckets, seed, in_backward):
    rule = seval(NESTEROV.replace("Float32(lr)", "Float32(lr / (1 + length(x)))"))
    found = trained(seed, accelerator, rule, in_backward=in_backward)
    torch.testing.assert_close(found, trained(seed, "cpu", rule), rtol=0, atol=0)


@pytest.mark.ecosystem
@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("name", ["Adam", "Rprop"])
def test_a_stock_rule_updates_pieces_as_it_would_the_whole(
    accelerator, small_buckets, request, name, in_backward
):
    rule = optimisers(f"O.{name}()")
    expected = trained(1, "cpu", rule)
    in_julias_loops = trained(1, accelerator, rule, in_backward=in_backward)
    torch.testing.assert_close(in_julias_loops, expected, rtol=0, atol=0)
    request.getfixturevalue("always_traced")
    torch.testing.assert_close(trained(1, accelerator, rule, in_backward=in_backward), expected)


@pytest.mark.ecosystem
def test_a_stock_rule_runs_as_a_kernel_on_the_hosts_own_tensors(request):
    rule = optimisers("O.AdamW(lambda = 0.1)")
    expected = trained(0, "cpu", rule)
    request.getfixturevalue("always_traced")
    with torch.profiler.profile() as seen:
        found = trained(0, "cpu", rule)
    torch.testing.assert_close(found, expected)
    assert "aten::sqrt" in {event.key for event in seen.key_averages()}


@pytest.fixture
def traced_units(monkeypatch):
    """An item for each unit that Julia has traced."""
    units, outline_of_all = [], resident.outline_of_all

    def noting(bundle):
        units.extend([len(bundle.members)] * (bundle.column == 0))
        return outline_of_all(bundle)

    monkeypatch.setattr(resident, "outline_of_all", noting)
    return units


STOCK = """Descent() Momentum() Nesterov() RMSProp() RMSProp(centred=true) Rprop() Adam()
    Lion() RAdam() AdaMax() OAdam() AdaGrad() AMSGrad() NAdam() AdamW(lambda=0.1) AdaBelief()
    OptimiserChain(O.AdaDelta(),O.Descent())
    OptimiserChain(O.SignDecay(),O.ClipGrad(0.7),O.AccumGrad(2),O.WeightDecay(),O.Adam())"""


@pytest.mark.ecosystem
@pytest.mark.parametrize("name", STOCK.split())
def test_a_repeated_trace_does_what_a_new_one_would(device, name, monkeypatch):
    """Of two groups, with several types and layouts, and with states that are a step apart."""
    rule = optimisers(f"O.{name}")
    found = trained(1, device, rule, on_device=True, in_backward=True)
    monkeypatch.setattr(resident.Resident, "repeat", lambda _self: False)
    expected = trained(1, device, rule, on_device=True, in_backward=True)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.ecosystem
@pytest.mark.parametrize("on_device", [False, True])
def test_a_stock_rule_is_traced_once_in_a_step_of_many_calls(
    accelerator, small_buckets, always_traced, traced_units, on_device
):
    weights = ones(accelerator, 20, 600)
    options = {"on_device": on_device, "in_backward": on_device}
    optimizer = JuliaOptimizer(weights, optimisers("O.Adam()"), **options)
    for rate in (0.5, 0.25):
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = rate
        sum(weight.sum() for weight in weights).backward()
        optimizer.step()
    assert len(traced_units) == 2
    torch.testing.assert_close(torch.cat(weights).cpu(), torch.full((20 * 600,), 0.25))
    powers = {state["3.1"] for state in optimizer.state.values()}
    assert len(powers) == 1 and powers.pop() == pytest.approx(0.9**3)


@pytest.mark.ecosystem
def test_a_trace_is_repeated_only_for_its_own_group_and_type(device, traced_units):
    dtypes = [torch.float32, torch.float64] * 4
    weights = [torch.ones(8, device=device, dtype=x, requires_grad=True) for x in dtypes]
    groups = [{"params": weights[:4], "lr": 0.5}, {"params": weights[4:], "lr": 2.0}]
    optimizer = JuliaOptimizer(groups, optimisers("O.Descent()"), on_device=True, in_backward=True)
    sum(weight.sum() for weight in weights).backward()
    optimizer.step()
    assert [weight[0].item() for weight in weights] == [0.5] * 4 + [-1] * 4
    assert len(traced_units) == 4


@pytest.mark.ecosystem
def test_a_repeat_that_fails_says_how_far_the_step_got(device, monkeypatch):
    weights, run_kernels, calls = ones(device, 4, 8), resident.run_kernels, []
    rule = optimisers("O.Momentum(1, 0)")
    optimizer = JuliaOptimizer(weights, rule, on_device=True, in_backward=True)

    def failing(*job):
        calls.append(job)
        if len(calls) == 2:
            raise RuntimeError("the device was lost")
        run_kernels(*job)

    optimizer.zero_grad()
    sum(weight.sum() for weight in weights).backward()
    optimizer.step()
    monkeypatch.setattr(resident, "run_kernels", failing)
    with pytest.raises(RuntimeError, match="was lost") as caught:
        sum(weight.sum() for weight in weights).backward()
    assert [weight[0].item() for weight in weights] == [0, 0, -1, -1]
    assert "2 to 3 took this step, with their state; parameter 1 may" in caught.value.__notes__[-1]


def ones(device, count, length):
    weights = [torch.ones(length, device=device, requires_grad=True) for _ in range(count)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    return weights


def descent():
    return seval("(x, dx; lr = 1) -> (x .-= lr .* dx; nothing)")


@pytest.mark.simulated
@pytest.mark.parametrize(("count", "length"), [(100, 64), (3, 10_000)])
def test_a_step_waits_by_the_bucket_and_pins_one_ring(simulated, small_buckets, count, length):
    weights = ones("sim", count, length)
    optimizer, before = JuliaOptimizer(weights, descent()), simulated.pinned.allocated
    with simulated.counting() as seen:
        optimizer.step()
        optimizer.step()
    buckets = 2 * math.ceil(8 * count * length / BUCKET)
    assert not seen.blocking_copies and 0 < seen.waits <= 2 * buckets
    assert all(weight.tolist() == [-1] * length for weight in weights)
    assert simulated.pinned.allocated - before == pipeline.BUCKETS * BUCKET
    pybridge.reclaim()
    assert simulated.pinned.allocated <= before


@pytest.mark.simulated
def test_an_objective_waits_a_few_times_whatever_its_tensors_types(simulated):
    layers = [(nn.Linear(4, 4).bfloat16(), nn.LayerNorm(4)) for _ in range(25)]
    model = nn.ModuleList(layer for pair in layers for layer in pair).to("sim")
    update = seval("obj -> (obj.parameters .-= obj.gradient; nothing)")
    with Objective(model, lambda model: sum(p.float().sum() for p in model.parameters())) as obj:
        obj()
        with simulated.counting() as seen:
            update(obj)
            obj()
    assert seen.blocking_copies <= 1 and seen.waits <= 8  # of which the loss is one
    assert model[1].weight.tolist() == [0] * 4


@pytest.mark.simulated
def test_in_backward_copies_as_it_goes_and_holds_few_gradients(simulated, monkeypatch):
    monkeypatch.setattr(offload, "_LEAST_BYTES", 0)
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(64))).to("sim")
    optimizer = JuliaOptimizer(model.parameters(), descent(), in_backward=True)
    x, sent = torch.ones(1, 64, device="sim", requires_grad=True), []
    output = model(x).sum()
    counter = simulated.counting()
    seen = counter.__enter__()
    x.register_hook(lambda _: (counter.__exit__(None, None, None), sent.append(seen.h2d))[1])
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    output.backward()
    optimizer.step()
    assert sent[0] > 48, "most weights were back on the device before backward ended"
    weights = sum(p.nbytes for p in model.parameters())
    assert torch.accelerator.max_memory_allocated() - before < 0.2 * weights


@pytest.mark.simulated
@pytest.mark.parametrize("in_backward", [False, True])
def test_an_option_on_the_device_is_read_once(simulated, in_backward):
    weights, rate = ones("sim", 20, 4), torch.tensor(0.5, device="sim")
    groups = [{"params": [weight]} for weight in weights]
    optimizer = JuliaOptimizer(groups, descent(), lr=rate, on_device=True, in_backward=in_backward)
    optimizer.zero_grad()
    with simulated.counting() as seen:
        sum(weight.sum() for weight in weights).backward()
        optimizer.step()
    assert seen.waits == 1 + in_backward  # whose step() checks that it has not changed
    assert all(weight.tolist() == [0.5] * 4 for weight in weights)


@pytest.mark.parametrize("in_backward", [False, True])
def test_parameters_that_share_memory_see_each_others_updates(accelerator, in_backward):
    flat = torch.ones(6, device=accelerator)
    weights = [flat[:4].detach().requires_grad_(), flat[2:].detach().requires_grad_()]
    optimizer = JuliaOptimizer(weights, descent(), in_backward=in_backward)
    sum(weight.sum() for weight in weights).backward()
    optimizer.step()
    assert flat.tolist() == [0, 0, -1, -1, 0, 0]


def test_a_later_hook_sees_the_new_weights(accelerator):
    [weight], seen = ones(accelerator, 1, 2), []
    optimizer = JuliaOptimizer([weight], descent(), in_backward=True)
    optimizer.zero_grad()
    weight.register_post_accumulate_grad_hook(lambda p: seen.extend(p.tolist()))
    weight.sum().backward()
    assert seen == [0, 0]


def test_a_rule_that_fails_in_a_later_bucket_leaves_what_it_says(accelerator, small_buckets):
    weights = [*ones(accelerator, 5, 600), *ones(accelerator, 1, 601), *ones(accelerator, 5, 600)]
    rule = seval('(x, dx) -> (x .-= dx; length(x) == 601 && error("odd"); nothing)')
    with pytest.raises(JuliaError, match="odd") as caught:
        JuliaOptimizer(weights, rule).step()
    assert "parameters 0 to 4 took this step" in caught.value.__notes__[-1]
    assert [weight.unique().item() for weight in weights] == [0] * 5 + [1] * 6
    JuliaOptimizer(weights, descent()).step()
    assert [weight.unique().item() for weight in weights] == [-1] * 5 + [0] * 6


def test_a_step_on_a_side_stream_and_on_two_devices(accelerator):
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    with torch.Stream(accelerator):
        weights = [ones(f"{accelerator}:{i % 2}", 1, 4)[0] for i in range(4)]
        JuliaOptimizer(weights, descent()).step()
        assert [weight.tolist() for weight in weights] == [[0] * 4] * 4


@pytest.mark.slow
@pytest.mark.ecosystem
@pytest.mark.simulated
def test_in_backward_works_on_a_device_after_juliacall():
    code = """
    import juliacall
    import torch, pybridge
    weight = torch.ones(2, device="sim", requires_grad=True)
    rule = pybridge.seval("(x, dx) -> (x .-= dx; nothing)")
    optimizer = pybridge.JuliaOptimizer([weight], rule, in_backward=True)
    weight.sum().backward()
    print(weight.tolist())
    """
    assert run_python(code, host="juliacall").stdout.strip() == "[0.0, 0.0]"


@pytest.mark.slow
@pytest.mark.ecosystem
def test_compiled_adam_on_buckets_of_the_real_size_is_torchs(accelerator):
    def after(make):
        torch.manual_seed(0)
        weights = [torch.randn(n).to(accelerator) for n in (9_000_001, 5, 70_001, 300)]
        optimizer = make(weights)
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn(weight.shape).to(accelerator)
            optimizer.step()
        return [weight.cpu() for weight in weights]

    with compiling(True) as fused:
        found = after(lambda weights: JuliaOptimizer(weights, optimisers("O.Adam(0.01)")))
    torch.testing.assert_close(found, after(lambda weights: torch.optim.Adam(weights, 0.01)))
    assert fused


@pytest.mark.simulated
def test_the_ring_is_no_leak_and_the_report_names_it(small_buckets):
    weights = ones("sim", 2, 4)
    with pybridge.assert_no_leaks():
        JuliaOptimizer(weights, descent()).step()
        [row] = (x for x in pybridge.report().holders if x.name == "pybridge's pinned buckets")
        assert row.nbytes == pipeline.BUCKETS * BUCKET and "reclaim()" in row.cure
