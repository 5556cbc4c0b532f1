"""Undoing what a step drew from the random generators."""

import ctypes
import random
import sys
from collections.abc import Callable
from typing import Any

import torch


class SavedGenerators:
    """The global generators of torch, on the host and on `device`, of NumPy and of Python."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._backend = None if device.type == "cpu" else torch.get_device_module(device)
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


# Copying these two states costs a sixth of a tiny model's step, and most steps draw from neither.
# So a copy is used again for as long as the generator's raw bytes are the same.

_Twister = ctypes.c_char * (625 * 4)  # 624 words and a position
_STATE_IS_INLINE = (
    random.Random.__mro__[1].__basicsize__ - object.__basicsize__ - ctypes.sizeof(_Twister)
) in range(8)
_copies: dict[str, tuple[Any, Any]] = {}


def _copied(name: str, raw: Any, copy: Callable[[], Any]) -> Any:
    if name not in _copies or _copies[name][0] != raw:
        _copies[name] = raw, copy()
    return _copies[name][1]


def _numpy_state(module: Any) -> Any:
    generator = module.get_bit_generator()
    if type(generator) is module.MT19937:
        raw = _Twister.from_address(generator.ctypes.state_address).raw
        state = _copied("numpy", raw, lambda: module.get_state(legacy=False))
        if not state["has_gauss"]:  # a spare normal draw can be used up with no change to them
            return state
    return module.get_state(legacy=False)


def _python_state() -> Any:
    if not _STATE_IS_INLINE:
        return random.getstate()
    generator = random.getstate.__self__  # type: ignore[attr-defined]
    raw = _Twister.from_address(id(generator) + object.__basicsize__).raw
    return _copied("python", (raw, generator.gauss_next), random.getstate)
