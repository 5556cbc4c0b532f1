"""Noticing a write by Julia, which autograd's version counters cannot see."""

import math
import zlib
from collections.abc import Iterable
from typing import Any

import numpy
import torch

from pybridge._memory.comparing import equal_each

_WORDS = {1: torch.uint8, 2: torch.int16}


class Fingerprint:
    """Checksums of arrays' bits, in the square root of their memory."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        self._sums = [_checksums(tensor) for tensor in tensors]

    def matches(self, tensors: Iterable[Any]) -> bool:
        return all(equal_each(zip(self._sums, map(_checksums, tensors), strict=False)))

    def changed(self, tensors: Iterable[Any]) -> list[Any]:
        tensors = list(tensors)
        same = equal_each(zip(self._sums, map(_checksums, tensors), strict=True))
        return [tensor for tensor, is_same in zip(tensors, same, strict=True) if not is_same]

    def check(self, tensors: Iterable[Any]) -> None:
        if not self.matches(tensors):
            raise RuntimeError(
                "a weight or an input was written between the forward and the backward pass, so "
                "the gradient would be wrong. Update it after the backward pass, or use a copy."
            )


def _checksums(tensor: Any) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        return torch.tensor(zlib.crc32(numpy.ascontiguousarray(tensor).data), device="cpu")
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    if not len(flat):
        return torch.empty(0)
    words = flat.as_strided(flat.shape, (1,)).view(_WORDS.get(flat.element_size(), torch.int32))
    # Sums by row and by column show elements that were swapped. An odd number of words in a
    # row shows a change to all of them, such as of sign, though the sum wraps around.
    per_element = len(words) // len(flat)
    width = math.isqrt(len(flat)) | 1
    whole = len(flat) // width * width * per_element
    table = words[:whole].view(-1, width, per_element)
    sums = [table.sum(axis, dtype=words.dtype).view(-1) for axis in (0, 1)]
    return torch.cat([*sums, words[whole:]])
