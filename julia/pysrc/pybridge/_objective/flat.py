"""Making a model's parameters and gradients aliases of two flat buffers, and keeping them so."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from pybridge._memory.moving import check_memory, evict, followers_of, lies_within, move
from pybridge._memory.pages import Zeros
from pybridge._objective.checks import ModelChanged, warn_if_shared
from pybridge._objective.places import Place, Slot

_RUN_ALIGNMENT = 64


class Run(NamedTuple):
    """Consecutive parameters of one dtype, and their range in the optimiser's vectors."""

    span: slice
    data: torch.Tensor
    gradient: torch.Tensor


class FlatWeights:
    """The two buffers, on the model's device and in its dtypes. Their storages stay in here."""

    def __init__(self, trainable: dict[str, nn.Parameter], spare: int) -> None:
        """Allocate, and leave the model alone until `bind`.

        `message` is the last run's gradient and then `spare` elements, which one collective sends.
        """
        self.device = next(iter(trainable.values())).device
        groups = [
            (dtype, dict(group))
            for dtype, group in itertools.groupby(trainable.items(), lambda item: item[1].dtype)
        ]
        extents, nbytes = [], 0
        for _, group in groups:
            start = nbytes + -nbytes % _RUN_ALIGNMENT
            nbytes = start + sum(parameter.nbytes for parameter in group.values())
            extents.append(slice(start, nbytes))
        self.bytes = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        last = groups[-1][0]
        self.gradients = Zeros(nbytes + spare * last.itemsize, torch.uint8, self.device)
        self.message = self.gradients.tensor[extents[-1].start :].view(last)
        self.runs: list[Run] = []
        self.slots: list[Slot] = []
        self.length = 0
        for (dtype, group), extent in zip(groups, extents, strict=True):
            data, gradient = (b[extent].view(dtype) for b in (self.bytes, self.gradients.tensor))
            first = self.length
            for name, parameter in group.items():
                span = range(self.length, self.length + parameter.numel())
                part = slice(span.start - first, span.stop - first)
                self.slots.append(Slot(name, parameter, span, data[part], gradient[part]))
                self.length = span.stop
            self.runs.append(Run(slice(first, self.length), data, gradient))
        self.parameters = [slot.parameter for slot in self.slots]

    def bind(self, aliases: Iterable[torch.Tensor]) -> None:
        followers = followers_of(self.parameters, aliases)
        for slot in self.slots:
            slot.data.part.copy_(slot.parameter.detach())
            move(slot.parameter, slot.data.renew(watch=True), followers[id(slot.parameter)])
            slot.attach_gradient()

    def unbind(self, aliases: Iterable[torch.Tensor] = (), slots: list[Slot] | None = None) -> None:
        """Give the parameters memory of their own."""
        slots = self.slots if slots is None else slots
        followers = followers_of([slot.parameter for slot in slots], aliases)
        for slot in slots:
            parameter = slot.parameter
            if parameter.grad is slot.grad:
                parameter.grad = None
            if slot.data.holds(parameter):
                if slots is self.slots:
                    slot.data.abandon()
                move(parameter, parameter.detach().clone(), followers[id(parameter)])

    def follow(self, trainable: dict[str, nn.Parameter]) -> None:
        """Accept new Parameter objects under the old names."""
        changed = trainable.keys() ^ {slot.name for slot in self.slots}
        if changed:
            names = ", ".join(sorted(changed))
            raise ModelChanged(f"these were added, removed, untied, frozen or unfrozen: {names}")
        for slot in self.slots:
            _check_fits(slot, trainable[slot.name])
        replaced = [slot for slot in self.slots if trainable[slot.name] is not slot.parameter]
        self.unbind(slots=replaced)
        for slot in replaced:
            slot.parameter = trainable[slot.name]
        self.parameters = [slot.parameter for slot in self.slots]

    def moved(self) -> list[Slot]:
        """The slots whose parameters were pointed elsewhere."""
        return [slot for slot in self.slots if not slot.data.holds(slot.parameter)]

    def take_back(self, moved: list[Slot]) -> None:
        """Bring parameters back into their places, with the values that they now have."""
        for slot in moved:
            _check_fits(slot, slot.parameter)
        warn_if_shared({slot.name: slot.parameter for slot in moved})
        with torch.inference_mode(False):
            # All are read before any is written: one may now lie in another's place.
            values = [self._outside(slot.parameter.detach()) for slot in moved]
            self._vacate([slot.data for slot in moved])
            for slot, value in zip(moved, values, strict=True):
                slot.data.part.copy_(value)
                slot.parameter.data = slot.data.renew(watch=True)

    def _vacate(self, places: list[Place]) -> None:
        """Give the tensors that users still have in `places` other memory."""
        parts = [slot.data.part for slot in self.slots] + [run.data for run in self.runs]
        ours = set(map(id, (self.bytes, *parts, *self.parameters)))

        def spares(tensor: torch.Tensor) -> bool:
            # Places that could not have storages of their own share the buffer's.
            is_shared = tensor.untyped_storage() is self.bytes.untyped_storage()
            elsewhere = is_shared and not any(lies_within(tensor, p.part) for p in places)
            return elsewhere or id(tensor) in ours

        evict([s for place in places if (s := place.occupant()) is not None], spares)

    def _outside(self, tensor: torch.Tensor) -> torch.Tensor:
        inside = 0 <= tensor.data_ptr() - self.bytes.data_ptr() < len(self.bytes)
        return tensor.clone() if inside else tensor

    def attach_gradients(self) -> bool:
        """Zero the flat gradient, but for what is in `.grad`. Says whether anything was."""
        self.gradients.clear()
        found = False
        for slot in self.slots:
            grad = slot.parameter.grad
            if grad is not None:  # the loss has called backward itself
                slot.gradient.part.copy_(grad.detach().to_dense())
                found = True
            slot.attach_gradient()
        return found

    def collect_gradients(self) -> bool:
        """Take in any `.grad` that a hook replaced during backward. Says whether any changed."""
        found = False
        for slot in self.slots:
            grad = slot.parameter.grad
            if grad is not slot.grad or not slot.gradient.holds(grad):
                if grad is None:
                    slot.gradient.part.zero_()
                else:
                    slot.gradient.part.copy_(grad.detach().to_dense().clone())
                slot.attach_gradient()
                found = True
            found = found or slot.grad._version != slot.grad_version
        return found


def _check_fits(slot: Slot, parameter: nn.Parameter) -> None:
    for trait in ("dtype", "device", "shape"):
        old, new = getattr(slot.data.part, trait), getattr(parameter, trait)
        if old != new:
            raise ModelChanged(f"the {trait} of {slot.name!r} went from {old} to {new}")
    check_memory(parameter, repr(slot.name))
