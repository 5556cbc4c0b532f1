"""The two vectors that the optimiser sees: the model's own memory, or a copy that is kept in step.

One rule holds for all. What torch has done to a parameter is taken into the vector before the
vector is next used, and where that would throw the optimiser's steps away, it is an error.
"""

import collections

import torch
from torch import nn

from pybridge import _gate
from pybridge._autograd.fingerprint import Fingerprint
from pybridge._memory.pages import Zeros
from pybridge._objective.checks import vector_dtype
from pybridge._objective.flat import FlatWeights
from pybridge._objective.places import Slot


class Aliased:
    """The vectors are the model's memory.

    Attributes:
        message: Where a pass leaves its gradient, followed by the reducer's spare elements.
    """

    remark = ""

    def __init__(self, flat: FlatWeights) -> None:
        self.flat = flat
        _, self.data, self.gradient = flat.runs[0]
        self.message = flat.message

    def take_in(self, moved: list[Slot], *, after_pass: bool = False) -> bool:
        """Follow what torch has done to the parameters, and say whether it had done anything."""
        if not moved:
            return False
        lost = [slot for slot in moved if _missed_a_write(slot)]
        self.flat.take_back(moved)
        if lost:
            raise RuntimeError(
                f"{lost[0].name!r} was pointed at other memory, as by `p.data = ...`, and then the "
                "Objective's parameters were written, so that write did not reach the model. "
                "Change the weight in place, or call sync() after pointing it elsewhere."
            )
        return True

    def push_weights(self) -> None:
        """Give the model the optimiser's weights."""

    def discard_gradient(self) -> None:
        """Free the last gradient's memory, where that can be done, for the forward pass to use."""
        self.flat.gradients.discard()

    def gather_gradient(self) -> None:
        """Bring the parameters' gradients to `message`."""

    def publish_gradient(self) -> None:
        """Bring `message` to `gradient`."""

    def end_call(self) -> None:
        """The optimiser has its turn from here."""


def _missed_a_write(slot: Slot) -> bool:
    place = slot.data
    return place.was_written_while_empty() and not torch.equal(
        place.part, slot.parameter.detach().to(place.part)
    )


class Mirrored(Aliased):
    """The vectors are a copy, which wins except where torch has written a parameter since."""

    def __init__(self, flat: FlatWeights, dtype: torch.dtype, staged: bool, spare: int) -> None:
        super().__init__(flat)
        device = torch.device("cpu") if staged else flat.device
        pinned = staged and flat.device.type not in ("cpu", "meta", "mps")
        self.data = torch.zeros(flat.length, dtype=dtype, device=device, pin_memory=pinned)
        self._zeros = Zeros(flat.length + spare, dtype, device)
        message = self._zeros.tensor.pin_memory() if pinned else self._zeros.tensor
        self.gradient = message[: flat.length]
        # Gradients are summed, over batches and ranks, on the device unless it lacks the precision.
        self._casts = any(run.data.dtype != dtype for run in flat.runs)
        if self._casts:
            self.message = message
        self.remark = ", a master copy" * self._casts + ", staged" * staged
        self._versions: dict[Slot, int] = {}
        self._overwrites = _Overwrites()

    def take_in(self, moved: list[Slot], *, after_pass: bool = False) -> bool:
        if moved:
            self.flat.take_back(moved)
        is_first = not self._versions
        for slot in moved:
            self._versions[slot] = -1
        written = [s for s in self.flat.slots if self._versions.get(s) != s.parameter._version]
        hopeless = not (is_first or after_pass) and self._overwrites.note(written, self.data)
        for slot in written:
            self._pull(slot, keep_low_bits=not is_first)
        if hopeless:
            raise RuntimeError(
                f"torch has written {hopeless!r} after each of the last steps, before the step had "
                "reached the model, so those steps were lost. This Objective's parameters are a "
                "copy: call sync() between the step and the write, or write to them instead."
            )
        return bool(written)

    def _pull(self, slot: Slot, *, keep_low_bits: bool) -> None:
        ours, theirs = slot.within(self.data), slot.data.part
        if keep_low_bits and ours.dtype != theirs.dtype:
            # A clamp at each step would otherwise round away all the small steps in between.
            theirs = theirs.to(ours.device)
            theirs = torch.where(ours.to(theirs.dtype) == theirs, ours, theirs)
        ours.copy_(theirs)
        self._versions[slot] = slot.parameter._version

    # The copies block: Julia may touch the vectors as soon as the call returns.

    def push_weights(self) -> None:
        for run in self.flat.runs:
            run.data.copy_(self.data[run.span])
        self._overwrites.forget_marks()

    def discard_gradient(self) -> None:
        super().discard_gradient()
        self._zeros.discard()

    def gather_gradient(self) -> None:
        if self._casts:
            self._pull_gradient()

    def publish_gradient(self) -> None:
        if not self._casts:
            self._pull_gradient()

    def _pull_gradient(self) -> None:
        for run in self.flat.runs:
            self.gradient[run.span].copy_(run.gradient)

    def end_call(self) -> None:
        self._overwrites.mark(self.data)


class _Overwrites:
    """Notices a parameter whose steps torch overwrites time after time.

    Once is how a checkpoint is loaded. Only a parameter that torch has just written is watched, so
    an ordinary step pays nothing.
    """

    _LIMIT = 2

    def __init__(self) -> None:
        self._written: set[Slot] = set()
        self._marks: dict[Slot, Fingerprint] = {}
        self._counts: collections.Counter[Slot] = collections.Counter()

    def note(self, written: list[Slot], data: torch.Tensor) -> str | None:
        """The name of one of the `written` that is past the limit."""
        self._written.update(written)
        for slot in written:
            mark = self._marks.pop(slot, None)
            stepped = mark is not None and not mark.matches([slot.within(data)])
            self._counts[slot] = self._counts[slot] + 1 if stepped else 0
        return next((slot.name for slot in written if self._counts[slot] >= self._LIMIT), None)

    def mark(self, data: torch.Tensor) -> None:
        self._marks = {slot: Fingerprint([slot.within(data)]) for slot in self._written}
        self._written.clear()

    def forget_marks(self) -> None:
        self._marks.clear()


def choose_storage(
    trainable: dict[str, nn.Parameter], staged: bool | None, dtype: torch.dtype | None, spare: int
) -> Aliased:
    dtype = vector_dtype(trainable, dtype)
    flat = FlatWeights(trainable, spare)
    if staged is None:
        staged = not _gate.shares_memory_of(flat.device)
    if staged or any(run.data.dtype != dtype for run in flat.runs):
        return Mirrored(flat, dtype, staged, spare)
    return Aliased(flat)
