"""Undoing what a step drew from the random generators."""

import ctypes
import functools
import random
import sys
from collections.abc import Callable
from typing import Any

import torch


class SavedGenerators:
    """The global generators of torch, on the host and on `device`, of NumPy and of Python."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._backend = _backend_of(device)
        self._numpy = sys.modules.get("numpy.random")
        self._torch_state = torch.default_generator.get_state()
        self._device_state = self._backend and self._backend.get_rng_state(device)
        self._numpy_state = self._numpy and _numpy_state(self._numpy)
        self._python_state = _python_state()

    def restore(self) -> None:
        torch.set_rng_state(self._torch_state)
        if self._backend:
            self._backend.set_rng_state(self._device_state, self._device)
        if self._numpy:
            self._numpy.set_state(self._numpy_state)
        random.setstate(self._python_state)


@functools.cache
def _backend_of(device: torch.device) -> Any:
    return None if device.type == "cpu" else torch.get_device_module(device)


# Copying these two states costs a sixth of a tiny model's step, and most steps draw from neither.
# So a copy is used again for as long as the generator's raw bytes are the same.

_Words = ctypes.c_char * (625 * 4)  # 624 words and a position
_STATE_IS_INLINE = (
    random.Random.__mro__[1].__basicsize__ - object.__basicsize__ - ctypes.sizeof(_Words)
) in range(8)


class _Twister:
    """The state of a Mersenne Twister, whose words lie at `address`."""

    def __init__(self, address: int, copy: Callable[[], Any]) -> None:
        self._words, self._copy = _Words.from_address(address), copy
        self._last: tuple[Any, Any] = None, None

    def state(self, spare: float | None = None) -> Any:
        raw, (known, state) = (self._words.raw, spare), self._last
        if raw != known:
            self._last = _, state = raw, self._copy()
        return state


@functools.lru_cache(1)  # which keeps the generator, and so its words
def _numpy_twister(module: Any, generator: Any) -> _Twister | None:
    if type(generator) is not module.MT19937:
        return None
    return _Twister(generator.ctypes.state_address, lambda: module.get_state(legacy=False))


def _numpy_state(module: Any) -> Any:
    generator = module.get_bit_generator()
    twister = _numpy_twister(module, generator)
    # A spare normal draw can be used up with no change to the words.
    if twister is not None and not (state := twister.state())["has_gauss"]:
        return state
    return module.get_state(legacy=False)


_python = random.getstate.__self__  # type: ignore[attr-defined]
_python_twister = _Twister(id(_python) + object.__basicsize__, random.getstate)


def _python_state() -> Any:
    return _python_twister.state(_python.gauss_next) if _STATE_IS_INLINE else random.getstate()
