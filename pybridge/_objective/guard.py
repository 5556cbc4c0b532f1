"""Flags in Julia's memory that govern its writes to the weights, which autograd cannot see.

They are set in place, since two calls into Julia cost a tenth of a tiny model's step.
"""

import ctypes
import functools
from typing import Any

import torch

from pybridge import _runtime

_Range = ctypes.c_size_t * 2


@functools.cache
def _frozen_range() -> Any:
    return _Range.from_address(_runtime.request("frozen_range"))


class Guard:
    """The flags are those of Julia's lease on the parameters; see `lease.jl`."""

    def __init__(self, weights: torch.Tensor) -> None:
        start = weights.data_ptr()
        self._range = (start, start + weights.nbytes) if weights.is_cpu else (0, 0)
        self.frozen, self.watched, self.retired = (ctypes.c_bool() for _ in range(3))
        self.watched.value = True
        self._outer: list[tuple[bool, Any]] = []

    def share_with(self, lease: Any, addresses: tuple[int, int, int]) -> None:
        ours = self.frozen, self.watched, self.retired
        self.frozen, self.watched, self.retired = theirs = [
            ctypes.c_bool.from_address(address) for address in addresses
        ]
        for old, new in zip(ours, theirs, strict=True):
            new.value = old.value
        self._lease = lease  # which keeps the flags' memory

    def __enter__(self) -> None:
        """Freeze the flat vector, and every handle on the model's weights."""
        outer = _frozen_range()[:] if _runtime.can_enter() else None
        self._outer.append((self.frozen.value, outer))
        self.frozen.value = True
        if outer is not None:
            _frozen_range()[:] = self._range

    def __exit__(self, *_error: object) -> None:
        self.frozen.value, outer = self._outer.pop()
        if outer is not None:
            _frozen_range()[:] = outer
