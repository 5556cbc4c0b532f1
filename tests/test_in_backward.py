"""Updating each parameter during the backward pass."""

import gc

import pytest
import torch
from test_on_device import adamw, loss, network, peak_of_torchs_allocations, train, trained
from torch import nn
from torch.optim.lr_scheduler import StepLR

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
    optimizer = descent([x])
    with pytest.raises(ValueError, match="no closure"):
        optimizer.step(lambda: x.sum().backward())
    with pytest.raises(RuntimeError, match="create_graph"):
        x.square().sum().backward(create_graph=True)
    with pytest.raises(TypeError, match="True or False"):
        descent([x], on_device="cuda")
    optimizer = JuliaOptimizer([x], seval('(x, dx) -> error("no good")'), in_backward=True)
    with pytest.raises(JuliaError, match="no good"):
        x.sum().backward()
    assert x.item() == 1
