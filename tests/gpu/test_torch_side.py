"""What the Python half does on a CUDA device. None of it needs Julia."""

import copy
import runpy

import pytest
import torch
from children import ROOT
from torch import nn

import pybridge

pytestmark = pytest.mark.gpu

MIB = 2**20
STALL = 200_000_000  # clock cycles, long enough for the host to run ahead


@pytest.fixture(autouse=True)
def side_stream():
    """The default stream would hide a missing fence."""
    pybridge.reclaim()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


def test_the_fences_order_two_streams():
    streams = runpy.run_path(ROOT / "julia/python/streams.py")
    other, device = torch.cuda.Stream(), torch.cuda.current_device()
    values = torch.zeros(1000, device="cuda")
    torch.cuda._sleep(STALL)
    values += 1
    ours = streams["julia_waits"](device, other.cuda_stream)
    with torch.cuda.stream(other):
        values *= 3
        torch.cuda._sleep(STALL)
        values += 1
    streams["torch_waits"](device, other.cuda_stream, ours)
    assert values.sum().item() == 4000


@pytest.mark.parametrize("staged", [True, False])
def test_training_on_a_busy_side_stream_equals_torchs(staged):
    def loss(model, x):
        torch.cuda._sleep(STALL // 10)
        return model(x).square().mean()

    model, x = nn.Linear(8, 8).cuda(), torch.randn(16, 8, device="cuda")
    reference = copy.deepcopy(model)
    sgd = torch.optim.SGD(reference.parameters(), lr=0.1)
    with pybridge.Objective(model, loss, staged=staged) as objective:
        assert objective.parameters.is_cuda != staged
        for _ in range(10):
            objective(x)
            objective.parameters -= 0.1 * objective.gradient
            sgd.zero_grad()
            loss(reference, x).backward()
            sgd.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_del_lowers_allocated_bytes_and_reclaim_lowers_reserved():
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    block = torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")
    del block
    assert torch.cuda.memory_allocated() == allocated
    assert torch.cuda.memory_reserved() >= reserved + 256 * MIB
    assert pybridge.reclaim().stages["caches"] >= 256 * MIB
    assert torch.cuda.memory_reserved() <= reserved


def test_a_real_out_of_memory_is_survived_if_garbage_caused_it():
    most = torch.cuda.mem_get_info()[0] * 6 // 10
    attempts = []

    def allocate():
        attempts.append(None)
        return torch.empty(most, dtype=torch.uint8, device="cuda")

    cycle = [torch.empty(most, dtype=torch.uint8, device="cuda")]
    cycle.append(cycle)
    del cycle
    held = pybridge.retry_on_oom(allocate)
    assert (len(held), len(attempts)) == (most, 2)
    with pytest.raises(torch.OutOfMemoryError, match="What holds it"):
        pybridge.retry_on_oom(allocate)
