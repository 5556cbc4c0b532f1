"""Flags in Julia's memory that govern its writes to the weights, which autograd cannot see.

They are set in place, since two calls into Julia cost a tenth of a tiny model's step.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from pybridge import _runtime

_T = TypeVar("_T")
_Range = ctypes.c_size_t * 2


class _Frozen(threading.local):
    """The addresses that Julia may not write. It reads only those of the thread that owns it."""

    def __init__(self) -> None:
        self.span: Any = _Range()


_frozen = _Frozen()


@functools.cache
def _share_span() -> None:
    theirs = _Range.from_address(_runtime.request("frozen_range"))
    theirs[:] = _frozen.span[:]
    _frozen.span = theirs


_runtime.after_start.append(_share_span)  # a loss may be what starts Julia


class Guard:
    """The flags are those of Julia's lease on the parameters; see `lease.jl`."""

    def __init__(self, weights: torch.Tensor) -> None:
        start = weights.data_ptr()
        self._range = (start, start + weights.nbytes) if weights.is_cpu else (0, 0)
        self.frozen, self.watched, self.retired = (ctypes.c_bool() for _ in range(3))
        self.watched.value = True

    def share_with(self, lease: Any, addresses: tuple[int, int, int]) -> None:
        ours = self.frozen, self.watched, self.retired
        self.frozen, self.watched, self.retired = theirs = [
            ctypes.c_bool.from_address(address) for address in addresses
        ]
        for old, new in zip(ours, theirs, strict=True):
            new.value = old.value
        self._lease = lease  # which keeps the flags' memory

    def frozen_during(self, function: Callable[[], _T]) -> _T:
        """Freeze the flat vector, and every handle on the model's weights, around `function()`."""
        if _runtime.can_enter():
            _share_span()
        outer = self.frozen.value, _frozen.span[:]
        try:
            self.frozen.value, _frozen.span[:] = True, self._range
            return function()
        finally:
            # With no call, not even to an `__exit__`: Ctrl-C could land there and skip the thaw.
            self.frozen.value, _frozen.span[:] = outer
