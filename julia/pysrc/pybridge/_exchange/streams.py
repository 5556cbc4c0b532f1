"""Ordering torch's CUDA work against Julia's. Each wait is an event on the device, not on the host.

`julia` is the address of a CUDA stream, and `device` its index. `earlier` is the stream that was
current at a borrow or a loan which now ends. Each wait returns torch's current stream.
"""

import functools
from typing import Any

import torch


@functools.cache
def _stand_in(device: torch.device) -> Any:
    """For Julia's streams, which CUDA.jl may destroy before torch frees what they used."""
    return torch.get_device_module(device).Stream(device)


def note_use(tensor: torch.Tensor, stream: Any) -> None:
    """Or torch would reuse its memory, once freed, before that stream had finished with it."""
    if tensor.untyped_storage().resizable():  # torch's cudaMallocAsync refuses any but its own.
        tensor.record_stream(stream)


def note_borrow(tensor: torch.Tensor) -> None:
    note_use(tensor, _stand_in(tensor.device))


def julia_waits(device: int, julia: int, earlier: Any = None) -> Any:
    current = torch.cuda.current_stream(device)
    for stream in {current, earlier} - {None}:
        torch.cuda.ExternalStream(julia, device).wait_stream(stream)
    return current


def torch_waits(device: int, julia: int, earlier: Any = None) -> Any:
    current = torch.cuda.current_stream(device)
    done = torch.cuda.ExternalStream(julia, device).record_event()
    others = () if earlier is None else (earlier, _stand_in(current.device))
    for stream in (current, *others):
        stream.wait_event(done)
    return current


def empty_cache() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
