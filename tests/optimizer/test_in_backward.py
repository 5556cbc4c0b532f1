"""Updating each parameter during the backward pass."""

import copy
import gc
import math
import threading

import pytest
import torch
from test_on_device import adamw, loss, network, peak_of_torchs_allocations, train, trained
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim.lr_scheduler import StepLR
from torch.utils.checkpoint import checkpoint

import pybridge
from pybridge import JuliaError, JuliaOptimizer, seval

each_mode = pytest.mark.parametrize("on_device", [False, True])


def descent(parameters, **options):
    rule = seval("(x, dx; lr) -> x .-= lr .* dx")
    return JuliaOptimizer(parameters, rule, in_backward=True, lr=0.25, **options)


@each_mode
def test_it_trains_as_the_ordinary_loop_does(device, on_device):
    def run(in_backward):
        model = network(device)
        first, *rest = model.parameters()
        optimizer = JuliaOptimizer(
            [first], adamw(), lr=0.01, on_device=on_device, in_backward=in_backward
        )
        optimizer.add_param_group({"params": rest, "lr": 0.03})
        scheduler = StepLR(optimizer, 1, 0.5)
        for _ in range(3):
            train(model, optimizer, 2)
            scheduler.step()
            optimizer.load_state_dict(optimizer.state_dict())
        assert all((p.grad is None) == in_backward for p in model.parameters())
        return model.state_dict()

    torch.testing.assert_close(run(True), run(False))


def test_backward_alone_is_the_step(device):
    model = network(device)
    optimizer = JuliaOptimizer(model.parameters(), adamw(), in_backward=True)
    for _ in range(6):
        loss(model).backward()
    assert len(optimizer.state) == 6
    torch.testing.assert_close(model.cpu().state_dict(), trained(device, adamw()))


@each_mode
def test_few_gradients_exist_at_once(device, on_device):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(16))).to(device)
    _optimizer = descent(model.parameters(), on_device=on_device)
    x = torch.ones(1, 256, device=device)
    model(x).sum().backward()
    peak = peak_of_torchs_allocations(lambda: model(x).sum().backward(), device)
    assert 1 <= peak / model[0].weight.nbytes < 5


def test_a_tied_weight_is_updated_once_with_its_whole_gradient(device):
    x = torch.ones(1, device=device, requires_grad=True)
    _optimizer = descent([x])
    (x * x + x).sum().backward()
    assert x.item() == 0.25


def test_only_the_newest_living_optimiser_steps():
    x = torch.ones(1, requires_grad=True)
    optimizers = [descent([x]), descent([x])]
    optimizers[1].param_groups[0]["lr"] = 0.5
    x.sum().backward()
    assert x.item() == 0.5
    optimizers.clear()
    gc.collect()
    x.sum().backward()
    assert (x.item(), x.grad.item()) == (0.5, 1) and not x._post_accumulate_grad_hooks


def test_one_that_is_unfrozen_later_is_left_to_step():
    x = torch.ones(1)
    optimizer = descent([x])
    x.requires_grad_().sum().backward()
    optimizer.step()
    optimizer.step()
    assert x.item() == 0.75


@pytest.mark.filterwarnings("ignore:Using backward")
def test_what_cannot_work_is_refused():
    x = torch.ones(1, requires_grad=True)
    _optimizer = descent([x])
    with pytest.raises(RuntimeError, match="create_graph"):
        x.square().sum().backward(create_graph=True)
    with pytest.raises(TypeError, match="True or False"):
        descent([x], on_device="cuda")
    _optimizer = JuliaOptimizer([x], seval('(x, dx) -> error("no good")'), in_backward=True)
    with pytest.raises(JuliaError, match="no good"):
        x.sum().backward()
    assert x.item() == 1


def test_a_closure_is_one_step(device):
    x = torch.ones(1, device=device, requires_grad=True)
    optimizer = descent([x])
    assert optimizer.step(lambda: x.sum().backward() or 7) == 7
    assert x.item() == 0.75 and x.grad is None


def unscale(x, optimizer):
    scaler = torch.amp.GradScaler(x.device.type)
    scaler.scale(torch.ones((), device=x.device))
    scaler.unscale_(optimizer)


@pytest.mark.parametrize(
    ("between", "cure"),
    [
        (lambda x, _: clip_grad_norm_(x, 1e30), "max_grad_norm=0"),
        (lambda x, _: clip_grad_norm_(x, 1e30, norm_type=math.inf), "max_grad_norm=0"),
        (lambda x, _: clip_grad_value_(x, 1e30), "gradient_clip_val=None"),
        (lambda x, _: torch._foreach_mul_([x.grad], (9 / x.grad.norm()).clamp(max=1)), "clip"),
        (lambda x, _: x.grad.data.div_(2), "scaled"),
        (lambda x, _: x.grad.mul_(torch.ones_like(x).tril()), "masked"),
        (lambda x, _: x.grad.__setitem__(0, 0), "in the rule"),
        (lambda x, _: x.grad.add_(x.detach(), alpha=0.1), "in the rule"),
        (lambda x, _: x.grad.isnan().any(), "in the rule"),
        (lambda x, _: x.grad.data.zero_(), "too late to zero"),
        (lambda x, _: setattr(x, "grad", None), "too late to zero"),
        (lambda x, _: setattr(x, "grad", torch.ones_like(x)), "too late to zero or replace"),
        (lambda x, _: x.detach().mul_(0.9), "Write before the forward pass"),
        (lambda x, _: x.sum().backward(), "gradient_accumulation_steps=1"),
        (lambda x, o: (o.zero_grad(), x.sum().backward()), "2 backward passes"),
        (lambda _, o: o.param_groups[0].update(lr=0.5), "Set it before backward"),
        (lambda x, _: torch.optim.SGD([x]).step(), "in the rule"),
        (lambda x, _: JuliaOptimizer([x], adamw()).step(), "Delete it"),
        (unscale, "bfloat16"),
    ],
)
def test_what_would_have_changed_the_step_fails_in_the_first(device, between, cure):
    x = torch.ones(2, 2, device=device, requires_grad=True)
    optimizer = descent([x])
    x.sum().backward()
    with pytest.raises(RuntimeError, match=f"in_backward.*{cure}"):
        between(x, optimizer)
        optimizer.step()


@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_loop_may_log_norms_and_do_what_changes_nothing(device, set_to_none):
    x, y, other = (torch.ones(n, device=device, requires_grad=True) for n in (9, 16, 1))
    optimizer = descent([x, y])
    for _ in range(2):
        optimizer.zero_grad(set_to_none)
        (x.sum() + y.sum()).backward()
        other.sum().backward()
        assert x.grad.untyped_storage().nbytes() <= 4 and "in_backward" in repr(x.grad)
        assert f"{clip_grad_norm_([x, y], math.inf):.1f}" == "5.0"
        assert (x.grad.norm().item(), y.grad.data.norm(2).item()) == (3, 4)
        x.grad /= 1
        optimizer.param_groups[0]["note"] = object()
        optimizer.step()
    assert x.unique().item() == y.unique().item() == 0.5 and x.grad is None


def test_a_model_can_be_moved_copied_or_left_after_backward_alone(device):
    model = nn.Linear(2, 1, bias=False).to(device)
    nn.init.zeros_(model.weight)
    optimizer = descent(model.parameters())
    for change in (nn.Module.double, copy.deepcopy, nn.Module.cpu, lambda _: pybridge.report()):
        model.weight.sum().backward()
        change(model)
    model.weight.sum().backward()
    model.zero_grad(set_to_none=False)
    model.weight.sum().backward()
    assert model.weight.tolist() == [[-1.5] * 2]
    del optimizer
    gc.collect()
    assert model.weight.grad is None


@pytest.mark.parametrize("is_shared", [False, True])
def test_reentrant_checkpoints_are_one_step_unless_they_share_a_weight(device, is_shared):
    a, b, x = (torch.ones(1, device=device, requires_grad=True) for _ in range(3))
    optimizer, y = descent([a, b]), x
    for weight in (a, a if is_shared else b):
        y = checkpoint(weight.mul, y, use_reentrant=True)
    if is_shared:
        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            y.backward()
    else:
        y.backward()
        optimizer.step()
        assert a.item() == b.item() == 0.75


def test_the_rule_runs_on_the_callers_thread_with_its_generator(device):
    threads, x = [], torch.zeros(4, device=device, requires_grad=True)
    rule = seval("""
    import Random
    note -> (keep(note); (x, dx) -> (note(); Threads.@threads(for _ in 1:2 end); x .= rand()))
    """)(lambda: threads.append(threading.current_thread()))
    _optimizer = JuliaOptimizer([x], rule, in_backward=True)
    expected = seval("Random.seed!(1); Threads.@threads(for _ in 1:2 end); Float32(rand())")
    seval("Random.seed!(1); nothing")
    x.sum().backward()
    assert threads == [threading.current_thread()] and x.tolist() == [expected] * 4
    assert torch._C._is_multithreading_enabled()
