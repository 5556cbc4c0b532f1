"""Undoing what a pass did to the model's buffers, and what it drew from the random generators.

A small buffer is simply copied. torch copies a large one at its first write, if it owns the memory.
Buffers that are not persistent are caches, which a module's other attributes may describe, so
those are never put back.
"""

import contextlib
import pickle
import random
import sys
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from pybridge import _gate
from pybridge import _torch_private as private
from pybridge._memory.moving import has_its_memory, is_dense, is_held_once
from pybridge._memory.transfer import checksums

_SMALL = 2**18  # bytes
_CPU = torch.device("cpu")


class SavedBuffer(NamedTuple):
    module: nn.Module
    name: str
    buffer: torch.Tensor
    version: int
    values: torch.Tensor | None = None
    checksum: int | None = None  # of one that has no `values`

    def current(self) -> torch.Tensor | None:
        return private.own_buffers(self.module).get(self.name)  # type: ignore[no-any-return]

    def is_persistent(self) -> bool:
        return self.name not in private.unsaved_buffer_names(self.module)


def save_buffers(modules: Iterable[nn.Module]) -> list[SavedBuffer]:
    return [
        _saved(SavedBuffer(module, name, buffer, _version(buffer)))
        for module in modules
        for name, buffer in private.own_buffers(module).items()
        if buffer is not None
        and buffer.layout is torch.strided
        and (not is_dense(buffer) or (not buffer.is_meta and has_its_memory(buffer)))
    ]


def _version(buffer: torch.Tensor) -> int:
    return 0 if buffer.is_inference() else int(private.version(buffer))


def _saved(saved: SavedBuffer) -> SavedBuffer:
    buffer = saved.buffer
    if buffer.nbytes > _SMALL and _is_plain(buffer):
        if not saved.is_persistent():
            return saved
        # The first write moves a lazily cloned buffer, which NumPy or Julia must not be using.
        is_torchs = buffer.untyped_storage().resizable()
        if not is_torchs and not saved.version:  # It has never been written, and may be constant.
            return saved._replace(checksum=checksums([buffer])[0])
        if is_torchs and private.lazy_clone and private.address and is_held_once(buffer):
            with contextlib.suppress(RuntimeError):  # its allocator cannot do this
                return saved._replace(values=private.lazy_clone(buffer.detach()))
    return SavedBuffer(*saved[:4], buffer.detach().clone())


def cheap_copy(values: torch.Tensor) -> torch.Tensor:
    """Of a `SavedBuffer`'s own `values`."""
    if values.nbytes > _SMALL and private.lazy_clone and _is_plain(values):
        with contextlib.suppress(RuntimeError):
            return private.lazy_clone(values)  # type: ignore[no-any-return]
    return values.clone()


def _is_plain(buffer: torch.Tensor) -> bool:
    return is_dense(buffer) and not buffer.is_quantized


def changed(buffers: Iterable[SavedBuffer]) -> list[SavedBuffer]:
    """Those that have been replaced or written."""
    found, unsure = [], []
    for saved in buffers:
        buffer, values = saved.buffer, saved.values
        if saved.current() is not buffer or saved.version != _version(buffer):
            found.append(saved)
        elif values is None:
            unsure += [saved] * (saved.checksum is not None)
        elif not _is_plain(buffer) or buffer.shape != values.shape:
            found += [saved] * (not torch.equal(buffer, values))
        elif not private.address or private.address(buffer) != private.address(values):
            unsure.append(saved)
    sums = checksums(x for saved in unsure for x in (saved.buffer, saved.values))
    pairs = zip(unsure, sums[::2], sums[1::2], strict=True)
    return found + [s for s, new, old in pairs if new != (s.checksum if old is None else old)]


def put_back(buffers: Collection[SavedBuffer]) -> str | None:
    """Restore the persistent ones. If one cannot be, returns what to say of that."""
    complaint = None
    for saved in changed(filter(SavedBuffer.is_persistent, buffers)):
        buffer, values = saved.buffer, saved.values
        private.own_buffers(saved.module)[saved.name] = buffer
        if values is None:
            if checksums([buffer]) != [saved.checksum]:
                torch.autograd.graph.increment_version(buffer)  # so that later passes copy it
                complaint = (
                    f"The pass wrote to the buffer {saved.name!r}, and that cannot be undone: it "
                    "is large, and NumPy, Julia or a file has its memory. Register a clone() of it."
                )
        elif buffer.shape != values.shape:
            buffer.data = values.clone()
        elif 0 not in buffer.stride() and not buffer.is_inference():
            buffer.detach().copy_(values)
    return complaint


class SavedGenerators:
    """torch's global generators, on the host and on `device`, and perhaps the languages' own."""

    def __init__(
        self, device: torch.device, *, with_pythons: bool = True, with_julias: bool = False
    ) -> None:
        self._device, self._host = device, torch.default_generator.get_state()
        self._backend = None if device == _CPU else torch.get_device_module(device)
        self._on_device = self._backend and self._backend.get_rng_state(device)
        self._pythons = _pythons() if with_pythons else None
        has_julia = with_julias and _gate.can_enter()
        self._julias = _gate.request("saved_generator") if has_julia else None

    def have_pythons_drawn(self) -> bool:
        return pickle.dumps(self._pythons) != pickle.dumps(_pythons())

    def restore(self) -> None:
        torch.set_rng_state(self._host)
        if self._backend:
            self._backend.set_rng_state(self._on_device, self._device)
        if self._julias is not None:
            _gate.request("restore_generator", self._julias)
        if self._pythons:
            random.setstate(self._pythons[0])
            if self._pythons[1]:
                sys.modules["numpy.random"].set_state(self._pythons[1])


def _pythons() -> tuple[Any, Any]:
    numpy = sys.modules.get("numpy.random")
    return random.getstate(), numpy and numpy.get_state(legacy=False)
