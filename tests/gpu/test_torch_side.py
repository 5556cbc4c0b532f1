"""What only a CUDA device can show of the Python half. None of it needs Julia."""

import runpy

import pytest
import torch
from children import ROOT

import pybridge

pytestmark = pytest.mark.gpu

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


@pytest.mark.parametrize("waiter", ["julia", "torch", "earlier", "julia at a return"])
def test_a_fence_orders_two_streams_that_race_without_it(waiter):
    streams = runpy.run_path(ROOT / "pybridge/_exchange/streams.py")
    ours, julia, earlier = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()
    where = torch.cuda.current_device(), julia.cuda_stream
    writer, reader, fence = {
        "julia": (ours, julia, lambda: streams["julia_waits"](*where)),
        "torch": (julia, ours, lambda: streams["torch_waits"](*where)),
        "earlier": (julia, earlier, lambda: streams["torch_waits"](*where, earlier)),
        "julia at a return": (earlier, julia, lambda: streams["julia_waits"](*where, earlier)),
    }[waiter]
    assert not sees_a_late_write(writer, reader, lambda: None)
    assert sees_a_late_write(writer, reader, fence)


def test_a_borrowed_block_is_not_reused_by_the_stream_that_made_it_while_julia_works():
    streams = runpy.run_path(ROOT / "pybridge/_exchange/streams.py")
    maker, julia = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(maker):
        tensor = torch.empty(2**22, device="cuda")
    address = tensor.data_ptr()
    streams["note_borrow"](tensor)
    with torch.cuda.stream(julia):
        torch.cuda._sleep(STALL)
    streams["torch_waits"](tensor.device.index, julia.cuda_stream, torch.cuda.current_stream())
    del tensor
    with torch.cuda.stream(maker):
        assert torch.empty(2**22, device="cuda").data_ptr() != address


def test_a_cublas_workspace_is_no_leak_and_hides_none():
    x, kept = torch.ones(64, 64, device="cuda"), []
    torch._C._cuda_clearCublasWorkspaces()  # streams are reused, with their workspaces
    with pybridge.assert_no_leaks():
        assert (x @ x).sum().item() == 64**3
    x @ x
    with pytest.raises(AssertionError, match="more is in use on cuda"), pybridge.assert_no_leaks():
        kept.append(x @ x)
