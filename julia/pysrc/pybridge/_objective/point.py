"""All that a pass depends on beside its batch, as it was when an operator was made."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from pybridge import _torch_private as private
from pybridge._memory.moving import has_its_memory, is_dense
from pybridge._memory.transfer import checksums
from pybridge._objective import undo
from pybridge._objective.weights import Weights


def all_weights(modules: list[nn.Module]) -> list[torch.Tensor]:
    """The frozen ones too, as far as their values can be read."""
    found = {id(p): p for m in modules for p in private.own_parameters(m).values()}
    return [p for p in found.values() if p is not None and _is_readable(p)]


def _is_readable(p: torch.Tensor) -> bool:
    return is_dense(p) and not p.is_meta and not p.is_quantized and has_its_memory(p)


def stamp_of(tensors: list[torch.Tensor]) -> list[tuple[int, int, int]]:
    """While this stays the same, torch will run a graph that has saved them."""
    return [(id(p), p.data_ptr(), p.is_inference() or private.version(p)) for p in tensors]


def tolerance(weights: Weights) -> float:
    """How far rounding may move one loss. A device's sums come in no fixed order."""
    is_exact = weights.device.type == "cpu" and all(x.dtype.itemsize > 2 for x in weights.parts)
    return 1e-5 if is_exact else 1e-3


def unrepeatable(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} at one point, so no solver can use it. Its batches have changed, or it draws from "
        "a generator of its own, as a DataLoader with shuffle and a `generator` does. Turn "
        "shuffling off or pass a list of batches, and draw from torch's global generator."
    )


class Point:
    """The modules' modes and buffers, autocast and the random generators can be brought back.

    The weights cannot, since a copy would double them. Unless it `lasts`, they are not watched.
    """

    def __init__(self, weights: Weights, *, lasts: bool) -> None:
        modules = weights.modules()
        self._device = weights.device
        self._modes = [(module, module.training) for module in modules]
        self._autocast = _autocast_on(self._device)
        self._buffers = [x for x in undo.save_buffers(modules) if x.is_persistent()]
        self._generators = undo.SavedGenerators(self._device, with_julias=True)
        self._sums = checksums(all_weights(modules)) if lasts else None

    def check(self, tensors: list[torch.Tensor]) -> None:
        if self._sums is not None and checksums(tensors) != self._sums:
            raise RuntimeError(
                "the model's weights have changed since this operator was made, and it belongs to "
                "the old ones. Make a new operator."
            )

    @contextlib.contextmanager
    def revisited(self, *, draws: bool) -> Iterator[None]:
        """The model gets copies of its buffers, since undoing a write would spoil a kept graph."""
        outside = draws and undo.SavedGenerators(self._device, with_julias=True)
        modes = [(module, not mode) for module, mode in self._modes if module.training != mode]
        copied = [x for x in self._buffers if x.values is not None]
        own = [x.current() for x in copied]
        copies: dict[int, Any] = {id(x.buffer): x.values for x in copied}  # tied ones stay tied
        try:
            _set_modes(modes, flipped=True)
            copies = {key: undo.cheap_copy(values) for key, values in copies.items()}
            _set_buffers(copied, [copies[id(x.buffer)] for x in copied])
            if outside:
                self._generators.restore()
            if (dtype := self._autocast) == _autocast_on(self._device):
                yield
            else:
                with torch.autocast(self._device.type, dtype, enabled=dtype is not None):
                    yield
        finally:
            _set_buffers(copied, own)
            _set_modes(modes, flipped=False)
            if outside:
                outside.restore()
        if complaint := undo.put_back([x for x in self._buffers if x.values is None]):
            raise RuntimeError(complaint)


def _autocast_on(device: torch.device) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def _set_modes(modes: list[tuple[nn.Module, bool]], *, flipped: bool) -> None:
    for module, mode in modes:
        module.training = mode != flipped


def _set_buffers(places: list[undo.SavedBuffer], tensors: list[Any]) -> None:
    for place, tensor in zip(places, tensors, strict=True):
        private.own_buffers(place.module)[place.name] = tensor
