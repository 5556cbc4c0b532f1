"""Ordering torch's CUDA work against Julia's. Each wait is an event on the device, not on the host.

`julia` is the address of a CUDA stream, and `device` its index.
"""

from typing import Any

import torch


def julia_waits(device: int, julia: int) -> Any:
    """Make Julia's stream wait for torch's current one, and return that."""
    current = torch.cuda.current_stream(device)
    torch.cuda.ExternalStream(julia, device).wait_stream(current)
    return current


def torch_waits(device: int, julia: int, earlier: Any = None) -> None:
    """Make torch's current stream wait for Julia's, and the `earlier` one too.

    torch reuses a freed block at once on the stream that allocated it, so before a release the
    stream that was current at the borrow must wait as well.
    """
    done = torch.cuda.ExternalStream(julia, device).record_event()
    for stream in {torch.cuda.current_stream(device), earlier} - {None}:
        stream.wait_event(done)


def empty_cache() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
