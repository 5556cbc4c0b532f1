"""On MPS a storage's pointer names a buffer, so no storage may start inside another.

The way round needs nothing of the device, so it is also run on the CPU.
"""

import copy

import pytest
import torch
from test_objective import X, assert_agrees, descend, loss, small
from torch import nn

from pybridge import Objective
from pybridge._memory import moving

needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an MPS device")


@pytest.fixture(params=["cpu", pytest.param("mps", marks=needs_mps)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(moving, "_OPAQUE", {"cpu"})
    return request.param


def test_it_trains_with_every_storage_at_the_start_of_its_buffer(device):
    model, x = small().to(device), X.to(device)
    reference = copy.deepcopy(model)
    with Objective(model, loss, staged=False) as objective:
        for _ in range(3):
            assert_agrees(objective, reference, x)
            descend(objective, reference)
        weights = [objective.parameters, *model.parameters()]
        gradients = [objective.gradient, *(p.grad for p in model.parameters())]
        for tensors in (weights, gradients):
            assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 1
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert all(p.untyped_storage().nbytes() == p.nbytes for p in model.parameters())


@pytest.mark.parametrize("staged", [False, True])
def test_replacing_one_weight_spares_its_backup_and_the_views_of_the_others(device, staged):
    model = nn.ParameterList(torch.ones(5, device=device) for _ in range(3))
    with Objective(model, lambda model: sum(p.sum() for p in model), staged=staged) as objective:
        backup, view = model[1].detach(), model[2].detach()[1:]
        model[1].data = torch.full_like(backup, 2)
        assert objective() == 20
        objective.parameters += 1
        assert objective() == 35
        assert backup.tolist() == [1] * 5 and view.tolist() == [2] * 4


def test_overlapping_weights_are_still_refused(device):
    model = nn.Linear(2, 2, device=device)
    model.other = nn.Parameter(model.weight.data[1])
    with pytest.raises(ValueError, match="on one storage"):
        Objective(model, loss)
