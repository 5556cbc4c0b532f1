"""What the Python half does on a device with streams and a cache. None of it needs Julia."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import pybridge

MIB = 2**20


@pytest.fixture(autouse=True)
def module(accelerator):
    """Such as `torch.cuda`. The test runs on a side stream: the default one would hide a race."""
    pybridge.reclaim()
    module = torch.get_device_module(accelerator)
    with module.stream(module.Stream(accelerator)):
        yield module
    module.synchronize()


@pytest.mark.parametrize("staged", [True, False])
def test_training_on_a_busy_side_stream_equals_torchs(accelerator, staged):
    def loss(model, x):
        if x.is_cuda:  # The simulated device counts a race, however the timing falls.
            torch.cuda._sleep(20_000_000)
        return model(x).square().mean()

    model, x = nn.Linear(8, 8).to(accelerator), torch.randn(16, 8, device=accelerator)
    reference = copy.deepcopy(model)
    sgd = torch.optim.SGD(reference.parameters(), lr=0.1)
    with pybridge.Objective(model, loss, staged=staged) as objective:
        assert objective.parameters.is_cpu == staged
        for _ in range(10):
            objective(x)
            objective.parameters -= 0.1 * objective.gradient
            sgd.zero_grad()
            loss(reference, x).backward()
            sgd.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_del_lowers_allocated_bytes_and_reclaim_lowers_reserved(accelerator, module):
    allocated, reserved = module.memory_allocated(), module.memory_reserved()
    block = torch.empty(256 * MIB, dtype=torch.uint8, device=accelerator)
    del block
    assert module.memory_allocated() == allocated
    assert module.memory_reserved() >= reserved + 256 * MIB
    assert pybridge.reclaim().stages["caches"] >= 256 * MIB
    assert module.memory_reserved() <= reserved


def test_a_real_out_of_memory_is_survived_if_garbage_caused_it(accelerator, module, simulated):
    attempts = []

    def allocate():
        attempts.append(None)
        return torch.empty(most, dtype=torch.uint8, device=accelerator)

    with simulated.room_for(100 * MIB) if simulated else contextlib.nullcontext():
        most = module.mem_get_info()[0] * 6 // 10
        cycle = [torch.empty(most, dtype=torch.uint8, device=accelerator)]
        cycle.append(cycle)
        del cycle
        held = pybridge.retry_on_oom(allocate)
        assert (len(held), len(attempts)) == (most, 2)
        with pytest.raises(torch.OutOfMemoryError, match="What holds it"):
            pybridge.retry_on_oom(allocate)
