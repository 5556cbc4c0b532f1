"""Making a model's parameters and gradients aliases of two flat buffers, and keeping them so."""

from collections.abc import Iterable

import torch
from torch import nn


def alias(
    flat: torch.Tensor, span: range, shape: Iterable[int], strides: Iterable[int]
) -> torch.Tensor:
    """A tensor on part of `flat`, through a storage of its own.

    A plain view would make `torch.save` of one layer write the whole buffer, and would let
    `share_memory_()` on one tensor move the buffer from under Julia.
    """
    size = flat.element_size()
    storage = flat.untyped_storage()[span.start * size : span.stop * size]
    return flat.new_empty(0).set_(storage, 0, tuple(shape), tuple(strides))


def whole(flat: torch.Tensor) -> torch.Tensor:
    return alias(flat, range(len(flat)), flat.shape, (1,))


class Place:
    """Where in a flat buffer one tensor belongs."""

    def __init__(self, flat: torch.Tensor, span: range, like: torch.Tensor) -> None:
        self._flat = flat
        self._span = span
        self._shape = like.shape
        # Dense strides in the same order, so that channels-last stays channels-last.
        self._strides = torch.empty_like(like, device="meta").stride()
        self._renew()

    def within(self, other: torch.Tensor) -> torch.Tensor:
        """The same place in another flat vector."""
        return other[self._span.start : self._span.stop].as_strided(self._shape, self._strides)

    def _renew(self) -> None:
        self.view = alias(self._flat, self._span, self._shape, self._strides)
        self._address = self.view.data_ptr()

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.data_ptr() == self._address and tensor.is_set_to(self.view)

    def fill(self, values: torch.Tensor | None) -> torch.Tensor:
        """Write `values` here, if given, and return a tensor that is here."""
        self._renew()  # the old view may have been moved along with its user
        return self.view if values is None else self.view.copy_(values)


class Slot:
    """One parameter, with its places."""

    def __init__(
        self, parameter: nn.Parameter, span: range, data: torch.Tensor, gradient: torch.Tensor
    ) -> None:
        self.parameter = parameter
        self.span = span
        self.data = Place(data, span, parameter)
        self.gradient = Place(gradient, span, parameter)

    def has_own_gradient(self) -> bool:
        grad = self.parameter.grad
        return grad is self.gradient.view and self.gradient.holds(grad)


class FlatWeights:
    """The two buffers, on the model's device. Their own storages are never handed out."""

    def __init__(self, trainable: dict[str, nn.Parameter], spare: int) -> None:
        """Allocate, and leave the model alone until `bind`.

        `message` is the gradient and then `spare` elements, so that one collective sends both.
        """
        first = next(iter(trainable.values()))
        total = sum(parameter.numel() for parameter in trainable.values())
        self.data = torch.empty(total, dtype=first.dtype, device=first.device)
        self.message = self.data.new_zeros(total + spare)
        self.gradient = self.message[:total]
        self.slots: dict[str, Slot] = {}
        start = 0
        for name, parameter in trainable.items():
            span = range(start, start + parameter.numel())
            self.slots[name] = Slot(parameter, span, self.data, self.gradient)
            start = span.stop

    def bind(self) -> None:
        for slot in self.slots.values():
            slot.parameter.data = slot.data.fill(slot.parameter.detach())
            slot.parameter.grad = slot.gradient.fill(None)

    def follow(self, trainable: dict[str, nn.Parameter]) -> None:
        """Accept new Parameter objects under the old names."""
        if trainable.keys() != self.slots.keys():
            changed = ", ".join(sorted(trainable.keys() ^ self.slots.keys()))
            raise _changed(f"these were added, removed, untied, frozen or unfrozen: {changed}")
        for name, parameter in trainable.items():
            self._check_fits(name, parameter)
        for name, parameter in trainable.items():
            slot = self.slots[name]
            if parameter is not slot.parameter:
                _unbind(slot)
                slot.parameter = parameter

    def _check_fits(self, name: str, parameter: nn.Parameter) -> None:
        view = self.slots[name].data.view
        for trait in ("dtype", "device", "shape"):
            old, new = getattr(view, trait), getattr(parameter, trait)
            if old != new:
                raise _changed(f"the {trait} of {name!r} went from {old} to {new}")

    def repair_data(self) -> list[Slot]:
        """Take in the values of parameters that were pointed elsewhere, and return their slots."""
        moved = {n: s for n, s in self.slots.items() if not s.data.holds(s.parameter)}
        if not moved:
            return []
        for name, slot in moved.items():
            self._check_fits(name, slot.parameter)
        # All are read before any is written: one may now lie in another's place.
        values = [slot.parameter.detach().clone() for slot in moved.values()]
        for slot, value in zip(moved.values(), values, strict=True):
            slot.parameter.data = slot.data.fill(value)
        return list(moved.values())

    def clear_gradient(self) -> None:
        """Zero the gradient, and point each `.grad` at it so that backward adds in place."""
        self.gradient.zero_()
        for slot in self.slots.values():
            if not slot.has_own_gradient():
                slot.parameter.grad = slot.gradient.fill(None)

    def collect_gradient(self) -> None:
        """Take in any `.grad` that a hook replaced during backward."""
        for slot in self.slots.values():
            if not slot.has_own_gradient():
                grad = slot.parameter.grad
                view = slot.gradient.fill(
                    None if grad is None else grad.detach().to_dense().clone()
                )
                slot.parameter.grad = view.zero_() if grad is None else view

    def unbind(self) -> None:
        for slot in self.slots.values():
            _unbind(slot)


def _unbind(slot: Slot) -> None:
    parameter = slot.parameter
    if parameter.grad is slot.gradient.view:
        parameter.grad = None
    if slot.data.holds(parameter):
        parameter.data = parameter.detach().clone()


def _changed(how: str) -> RuntimeError:
    return RuntimeError(
        f"the model's trainable parameters changed after this Objective was made: {how}. "
        "Undo that, or make a new Objective."
    )
