"""Undoing what a step did to running statistics, with no copy of a buffer that it only reads.

A small buffer is simply copied. A large one is copied by torch at its first write, if torch owns
its memory. One on a NumPy array or in a mapped file is copied once a step is seen to write it.
Buffers that are not persistent are masks and caches, and are left alone.
"""

import warnings
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from torch import nn

from pybridge._autograd.fingerprint import Fingerprint
from pybridge._memory.comparing import equal_each
from pybridge._memory.moving import has_its_memory, is_dense, is_held_once

_SMALL = 2**18  # bytes

_address = getattr(torch._C, "_data_address", None)  # unlike `data_ptr`, it forces no copy
_COPIES_ON_WRITE = _address is not None and all(
    hasattr(torch.Tensor, name) for name in ("_lazy_clone", "_use_count")
)

Key = tuple[int, str]  # a module's id, and the buffer's name in it


class History:
    """What the steps so far have shown about a model's large buffers."""

    def __init__(self) -> None:
        self.written: set[Key] = set()
        self.checked: set[tuple[Key, bool]] = set()  # with the module's mode


class Saved(NamedTuple):
    module: nn.Module
    name: str
    buffer: torch.Tensor
    values: torch.Tensor | None

    @property
    def key(self) -> Key:
        return id(self.module), self.name

    def is_registered(self) -> bool:
        return self.module._buffers.get(self.name) is self.buffer


def overwritten(buffers: Iterable[Saved]) -> dict[Key, torch.Tensor]:
    """The saved values of those that no longer have them."""
    pairs = {
        saved.key: (saved.buffer, saved.values)
        for saved in buffers
        if saved.values is not None and not _is_unwritten_copy(saved.buffer, saved.values)
    }
    same = equal_each(pairs.values())
    return {key: pairs[key][1] for key, is_same in zip(pairs, same, strict=True) if not is_same}


def put_back(buffers: Collection[Saved]) -> None:
    old = overwritten(buffers)
    for saved in buffers:
        saved.module._buffers[saved.name] = saved.buffer
        if (values := old.get(saved.key)) is None:
            continue
        if saved.buffer.shape == values.shape:
            saved.buffer.detach().copy_(values)
        else:
            saved.buffer.data = values.clone()


class SavedBuffers:
    def __init__(self, modules: Iterable[nn.Module], history: History) -> None:
        self._history = history
        self._watched: list[tuple[Saved, int, Fingerprint | None]] = []
        self.saved = [
            Saved(module, name, buffer, buffer.detach().clone())
            if buffer.nbytes <= _SMALL
            else self._save_large(module, name, buffer)
            for module in modules
            for name, buffer in module._buffers.items()
            if buffer is not None
            and buffer.layout is torch.strided
            and name not in module._non_persistent_buffers_set
            and _can_be_read(buffer)
        ]

    def _save_large(self, module: nn.Module, name: str, buffer: torch.Tensor) -> Saved:
        key, history = (id(module), name), self._history
        if key in history.written or not _COPIES_ON_WRITE or not is_dense(buffer):
            return Saved(module, name, buffer, buffer.detach().clone())
        saved, fingerprint = Saved(module, name, buffer, _lazy_copy(buffer)), None
        if saved.values is None and (key, module.training) not in history.checked:
            fingerprint = Fingerprint([buffer])  # a write through `.data` leaves the version alone
        self._watched.append((saved, _version(buffer), fingerprint))
        return saved

    def learn(self) -> list[str]:
        """Note which large buffers were written, and name those of them that have no copy."""
        if not self._watched:
            return []
        lost = []
        changed = overwritten(s for s, version, _ in self._watched if version == _version(s.buffer))
        for saved, version, fingerprint in self._watched:
            key = saved.key
            is_intact = version == _version(saved.buffer) and key not in changed
            if fingerprint is not None:
                self._history.checked.add((key, saved.module.training))
                is_intact = is_intact and fingerprint.matches([saved.buffer])
            if not is_intact:
                self._history.written.add(key)
                lost += [saved.name] * (saved.values is None)
        self._watched.clear()
        return lost

    def restore(self) -> None:
        lost = self.learn()
        put_back(self.saved)
        if lost:
            warnings.warn(
                f"the buffer {lost[0]!r} was written by a step that had to be undone, and keeps "
                "that write: it is large, and its memory is not torch's own. Later steps copy it "
                "first. To protect it from the start, register a clone() of it.",
                RuntimeWarning,
                stacklevel=2,
            )


def _can_be_read(buffer: torch.Tensor) -> bool:
    if not is_dense(buffer):
        return True
    return buffer.untyped_storage().nbytes() == buffer.nbytes or has_its_memory(buffer)


def _is_unwritten_copy(buffer: torch.Tensor, values: torch.Tensor) -> bool:
    if _address is None or buffer.nbytes <= _SMALL or buffer.shape != values.shape:
        return False
    return bool(_address(buffer) == _address(values))


def _version(buffer: torch.Tensor) -> int:
    return 0 if buffer.is_inference() else buffer._version


def _lazy_copy(buffer: torch.Tensor) -> torch.Tensor | None:
    # The first write moves the buffer, which NumPy, Julia or another consumer must not be using.
    if not buffer.untyped_storage().resizable() or not is_held_once(buffer):
        return None
    try:
        return buffer.detach()._lazy_clone()
    except RuntimeError:  # its allocator cannot do this
        return None
