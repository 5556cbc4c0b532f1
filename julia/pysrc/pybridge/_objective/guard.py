"""Flags in Julia's memory that govern its writes to the weights, which autograd cannot see.

They are set in place, since two calls into Julia cost a tenth of a tiny model's step.
"""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from pybridge import _gate

_T = TypeVar("_T")

# The weights of each pass that is running, on any thread. Julia is told those of the newest.
_passes: dict[tuple[int, int, object], None] = {(0, 0, None): None}


class Guard:
    """The flags are those of Julia's lease on the parameters; see `lease.jl`."""

    def __init__(self, weights: torch.Tensor) -> None:
        start = weights.data_ptr()
        self._range = (start, start + weights.nbytes) if weights.is_cpu else (0, 0)
        self.frozen, self.watched, self.retired = (ctypes.c_bool() for _ in range(3))
        self.watched.value = True

    def share_with(self, lease: Any, address: int) -> None:
        ours = self.frozen, self.watched, self.retired
        self.frozen, self.watched, self.retired = theirs = [
            ctypes.c_bool.from_address(address + i) for i in range(3)
        ]
        for old, new in zip(ours, theirs, strict=True):
            new.value = old.value
        self._lease = lease  # which keeps the flags' memory

    def frozen_during(self, function: Callable[[], _T]) -> _T:
        """Freeze the flat vector, and every handle on the model's weights, around `function()`."""
        key, outer = (*self._range, function), self.frozen.value
        try:
            _passes[key], self.frozen.value, _gate.frozen[:] = None, True, self._range
            return function()
        finally:
            # With no call, not even to an `__exit__`: Ctrl-C could land there and skip the thaw.
            del _passes[key]
            self.frozen.value, _gate.frozen[:] = outer, [*_passes][-1][:2]
