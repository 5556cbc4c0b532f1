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


def sees_a_late_write(writer, reader, fence):
    """Whether `reader` gets what `writer` has been asked to write, with `fence` between them."""
    value, seen = torch.zeros(2, 1, device="cuda")
    for written in (1, 2):  # a kernel's first launch loads it, which waits for every stream
        torch.cuda.synchronize()
        with torch.cuda.stream(writer):
            torch.cuda._sleep(STALL)
            value.fill_(written)
        fence()
        with torch.cuda.stream(reader):
            seen.copy_(value)
    torch.cuda.synchronize()
    return seen.item() == 2


@pytest.mark.parametrize("waiter", ["julia", "torch", "earlier"])
def test_a_fence_orders_two_streams_that_race_without_it(waiter):
    streams = runpy.run_path(ROOT / "julia/python/streams.py")
    ours, julia, earlier = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()
    where = torch.cuda.current_device(), julia.cuda_stream
    writer, reader, fence = {
        "julia": (ours, julia, lambda: streams["julia_waits"](*where)),
        "torch": (julia, ours, lambda: streams["torch_waits"](*where)),
        "earlier": (julia, earlier, lambda: streams["torch_waits"](*where, earlier)),
    }[waiter]
    assert not sees_a_late_write(writer, reader, lambda: None)
    assert sees_a_late_write(writer, reader, fence)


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


def test_a_cublas_workspace_is_no_leak_and_hides_none():
    x, kept = torch.ones(64, 64, device="cuda"), []
    torch._C._cuda_clearCublasWorkspaces()  # streams are reused, with their workspaces
    with pybridge.assert_no_leaks():
        assert (x @ x).sum().item() == 64**3
    x @ x
    with pytest.raises(AssertionError, match="more is in use on cuda"), pybridge.assert_no_leaks():
        kept.append(x @ x)
