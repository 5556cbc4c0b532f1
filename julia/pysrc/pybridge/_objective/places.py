"""Where in the flat buffers one parameter and its gradient lie, and whether they still do."""

import functools
import weakref

import torch
from torch import nn

from pybridge._autograd.fingerprint import Fingerprint
from pybridge._memory.moving import has_addresses

# Inductor takes a tensor's storage to start on such a boundary, and reads the rest off its offset.
_BOUNDARY = 16


def alias(part: torch.Tensor) -> torch.Tensor:
    """A tensor on the memory of the dense `part`, through a storage of its own.

    A plain view would make `torch.save` of one layer write the whole buffer, and would let
    `share_memory_()` on one tensor move the buffer from under Julia. Where a storage cannot
    start inside another, as on MPS, only a part at the start of its buffer gets one.
    """
    size = part.element_size()
    start = int(part.storage_offset()) * size
    storage, before = part.untyped_storage(), start
    if start == 0 or has_addresses(part):
        before = start % _BOUNDARY
        storage = storage[start - before : start + part.nbytes]
    with torch.inference_mode(False):  # autograd could not use an inference tensor
        return part.new_empty(0).set_(storage, before // size, part.shape, part.stride())


class Place:
    """Part of a flat buffer, and the one storage through which users' tensors reach it."""

    def __init__(self, part: torch.Tensor) -> None:
        self.part = part
        self._address, self._shape, self._strides = part.data_ptr(), part.shape, part.stride()
        self._left: list[Fingerprint] = []
        self._storage: weakref.ref[torch.UntypedStorage] | None = None

    def renew(self, *, watch: bool = False) -> torch.Tensor:
        """A new tensor that is here. With `watch`, the values are noted when its storage dies."""
        tensor = alias(self.part)
        self._left = []
        note = functools.partial(_note, self._left, self.part) if watch else None
        self._storage = weakref.ref(tensor.untyped_storage(), note)
        self._start = tensor.untyped_storage().data_ptr()
        return tensor

    def abandon(self) -> None:
        self._storage = None

    def holds(self, tensor: torch.Tensor) -> bool:
        return (
            tensor.data_ptr() == self._address
            and self._storage is not None
            and tensor.untyped_storage() is self._storage()
            and tensor.shape == self._shape
            and tensor.stride() == self._strides
        )

    def occupant(self) -> torch.UntypedStorage | None:
        """The storage, if some tensor still has it and it has not moved."""
        storage = self._storage() if self._storage else None
        return storage if storage is not None and storage.data_ptr() == self._start else None

    def was_written_while_empty(self) -> bool:
        return any(not left.matches([self.part]) for left in self._left)


def _note(left: list[Fingerprint], part: torch.Tensor, _storage: object) -> None:
    left.append(Fingerprint([part]))


class Slot:
    """One parameter, with its range in the optimiser's vectors and its places."""

    def __init__(
        self, name: str, like: nn.Parameter, span: range, data: torch.Tensor, gradient: torch.Tensor
    ) -> None:
        self.name = name
        self.span = span
        self.shape = like.shape
        # Dense strides in the same order, so that channels-last stays channels-last.
        self.strides = torch.empty_like(like, device="meta").stride()
        self.data = Place(data.as_strided(self.shape, self.strides))
        self.gradient = Place(gradient.as_strided(self.shape, self.strides))
        self.grad = self.gradient.renew()
        self.grad_version = 0  # when it was last attached
        self.parameter = like  # last, so that `data` is not watching when this lets go of it

    def within(self, vector: torch.Tensor) -> torch.Tensor:
        """This parameter's part of a contiguous `vector` that is laid out as the optimiser's."""
        return vector[self.span.start : self.span.stop].as_strided(self.shape, self.strides)

    def attach_gradient(self) -> None:
        """Point `.grad` at the flat gradient, so that backward adds in place."""
        if not self.gradient.holds(self.grad):
            self.grad = self.gradient.renew()
        self.parameter.grad = self.grad
        self.grad_version = self.grad._version
