"""Copying and comparing many tensors, with few waits and no large temporary."""

import contextlib
import math
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy
import torch

from pybridge._memory.pipeline import Piece, Pipeline, has_streams

_PART = 2**24  # elements; a copy that changes the type has a temporary of at most this many
_FEW, _FEW_ON_HOST = 2**10, 2**14  # elements that are cheaper to read whole than to add up
_WORDS = {1: torch.uint8, 2: torch.int16}


def _wait_for(devices: Iterable[torch.device]) -> None:
    for device in filter(has_streams, set(devices)):
        torch.accelerator.current_stream(device).synchronize()


def copy_all(
    pairs: Iterable[tuple[torch.Tensor, torch.Tensor]],
    write: Callable[[torch.Tensor, torch.Tensor], Any] = torch.Tensor.copy_,
) -> None:
    """Copy each pair's second to its first. On return, the host may use either.

    One that is on the host has no gaps. `write(target, values)` stores a part, unless that is sent
    from the host to a device.
    """

    def receive(pieces: list[Piece]) -> None:
        for piece in pieces:
            write(piece.owner.view(-1)[piece.span], piece.on_host[0].view(-1))

    pipelines: dict[torch.device, Pipeline] = {}
    with contextlib.ExitStack() as stack:
        for target, source in pairs:
            near, far = (source, target) if source.is_cpu else (target, source)
            if not (near.is_cpu and has_streams(far.device)):
                count = 1 if target.dtype == source.dtype else math.ceil(target.numel() / _PART)
                parts = [x.chunk(count) if count > 1 else [x] for x in (target, source)]
                for to, values in zip(*parts, strict=True):
                    write(to, values.to(to.device))
                continue
            if far.device not in pipelines:
                pipelines[far.device] = stack.enter_context(Pipeline(far.device, receive))
            if not near.is_contiguous():
                order = near.dim_order()
                near, far = near.permute(order), far.permute(order)
            if source.is_cpu:
                pipelines[far.device].send(far, near)
            else:
                pipelines[far.device].fetch(near, [far])
        for pipeline in pipelines.values():
            pipeline.flush()


def checksums(arrays: Iterable[Any]) -> list[int | None]:
    """A number for the bits of each tensor or NumPy array, which shows writes that torch cannot."""
    arrays = list(arrays)
    fetched = [
        _sums(x).to("cpu", non_blocking=has_streams(x.device)) if torch.is_tensor(x) else x
        for x in arrays
    ]
    _wait_for(x.device for x in arrays if torch.is_tensor(x))
    return [x if x is None else zlib.crc32(_bytes(x)) for x in fetched]


def _bytes(array: Any) -> Any:
    return array.numpy() if torch.is_tensor(array) else numpy.ascontiguousarray(array).data


def _sums(tensor: torch.Tensor) -> torch.Tensor:
    """Integers, about twice as many as the square root of the number of elements."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if not tensor.is_contiguous():
        tensor = tensor.permute(tensor.dim_order()).contiguous()
    count = tensor.numel()
    flat = tensor.as_strided((count,), (1,))
    words = flat.view(_WORDS.get(flat.element_size(), torch.int32))
    if count <= (_FEW_ON_HOST if tensor.is_cpu else _FEW):
        return words
    # Sums by row and by column show elements that were swapped. An odd number of words in a
    # row shows a change to all of them, such as of sign, though the sum wraps around.
    width, per_element = math.isqrt(count) | 1, len(words) // count
    whole = count // width * width * per_element
    table = words[:whole].view(-1, width, per_element)
    sums = [table.sum(axis, dtype=words.dtype).view(-1) for axis in (0, 1)]
    return torch.cat([*sums, words[whole:]])


def check_unwritten(arrays: Iterable[Any], sums: list[int | None]) -> None:
    """Julia's own arrays, and NumPy's, have no version counter for autograd to check."""
    if checksums(arrays) != sums:
        raise RuntimeError(
            "a weight or an input was written between the forward and the backward pass, so the "
            "gradient would be wrong. Update it after the backward pass, or use a copy."
        )
