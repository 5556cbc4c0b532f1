"""What one call into Julia is to update, how far it got, and what to undo if it fails."""

import itertools
from typing import Any, NamedTuple

import torch

from pybridge._kernels.compact import Compact
from pybridge._kernels.shards import own_part
from pybridge._optimizer.nesting import State, is_container, is_nested
from pybridge._optimizer.states import Bits, OpenState


class Manner(NamedTuple):
    """How the rule is called.

    Attributes:
        only_starts: Whether the rule only makes the first state, and writes no weight.
        is_step: If not, no gradient is read.
        is_together: Whether the last parameter is an empty one, whose state all the others share.
    """

    only_starts: bool
    is_step: bool
    is_together: bool
    bits: Bits


class Work:
    """Julia goes through units in order. Each lists the indices of the parameters that it has.

    Attributes:
        groups: The options of each group, and how many parameters it has.
        is_new: For each parameter, whether this is its first step. Dropping its state then undoes
            all that the step did, but for a write to the weights.
        done: How many units have had their whole step. None until Julia has said.
    """

    def __init__(
        self,
        groups: list[tuple[Any, int]],
        parameters: list[torch.Tensor],
        gradients: list[torch.Tensor],
        states: list[State],
        is_new: list[bool],
        manner: Manner,
    ) -> None:
        self.groups, self.parameters, self.gradients = groups, parameters, gradients
        self.states, self.is_new, self.manner = states, is_new, manner
        self.units: list[list[int]] = []
        self.done: int | None = None
        self._torn: list[int] = []
        self._backups: dict[int, torch.Tensor] = {}
        self._backed_up = 0
        self._open: dict[int, OpenState] = {}  # A flat state with nothing of ours is as it is.

    def home(self, index: int) -> torch.device:
        """Where the rule gets this parameter's arrays."""
        return self.parameters[index].device

    def open(self) -> None:
        has_ours = self.manner.is_together or any(self.manner.bits)
        for index, state in enumerate(self.states):
            if has_ours or is_nested(state):
                self._open_state(index).settle()

    def _open_state(self, index: int) -> OpenState:
        if index not in self._open:
            bits = Bits() if self._is_shared(index) else self.manner.bits
            where = self.states[index], self.parameters[index], self.home(index)
            self._open[index] = OpenState(*where, bits, is_step=self.manner.is_step)
        return self._open[index]

    def _is_shared(self, index: int) -> bool:
        return self.manner.is_together and index == len(self.parameters) - 1

    def _before_storing(self, indices: list[int], changed: State) -> None:
        if any(map(is_container, changed.values())):  # which `close` must nest
            for index in indices:
                self._open_state(index)

    def _target_for(self, index: int, value: Any, old: Any) -> Compact | None:
        return self._open[index].target_for(value, old) if index in self._open else None

    def _extended(self, index: int, high: torch.Tensor) -> Compact | None:
        """The weights with their low bits, if they have any that the rule is to see."""
        state = self._open.get(index)
        if state is None or state.low is None or self.manner.only_starts:
            return None
        return Compact(high, state.low, state.threshold)

    def close(self) -> None:
        done = set(itertools.chain(*self.units[: self.done or 0])) if self._open else ()
        for index, state in self._open.items():
            state.close(took_step=self.manner.is_step and index in done)

    def note_progress(self, done: int, torn: list[int]) -> None:
        """`torn` are the later units that may have been written to."""
        self.done, self._torn = done, torn

    def back_up(self, count: int) -> None:
        """Copy the weights of the first `count` units to the host, if this is their first step.

        It is for when they are written before the others' state is made, which may not fit on the
        device. On the CPU a copy would take the very memory that is short.
        """
        for unit in self.units[self._backed_up : count]:
            for index in unit:
                weights = self.parameters[index]
                is_first = self.is_new[index] and not self.states[index]
                if is_first and weights.device.type not in ("cpu", "meta"):
                    self._backups[index] = own_part(weights).to("cpu")
        self._backed_up = count

    def is_written_aside(self, index: int) -> bool:
        """Whether the rule had a copy of these weights."""
        return False

    def undo(self, are_copies: bool) -> tuple[list[int], list[int]]:
        """After a failure: the parameters that stay after the step, and those that may be torn."""
        for index, backup in reversed(self._backups.items()):  # Two may share their memory.
            own_part(self.parameters[index]).copy_(backup)
        after = itertools.chain(*self.units[: self.done or 0])
        torn = (i for unit in self._torn for i in self.units[unit] if i not in self._backups)
        return [i for i in after if i not in self._backups], [
            i
            for i in torn
            if (self.states[i] and not self.is_new[i])
            or not (are_copies or self.is_written_aside(i))
        ]


def outcome(groups: list[dict[str, Any]], updated: list[Any], in_doubt: list[Any]) -> str:
    """What a failed step left of the parameters in `groups`."""
    places: dict[torch.Tensor, int] = {}
    names: list[Any] = []
    for group in groups:
        places |= {p: place for place, p in enumerate(group["params"], len(names))}
        names += group.get("param_names") or range(len(names), len(names) + len(group["params"]))
    after, torn = (list({places[p] for p in some}) for some in (updated, in_doubt))
    if not after and not torn:
        return "JuliaOptimizer: this step changed no weight and no state."
    parts = []
    if after:
        parts.append(f"{_listed(names, after)} took this step, with their state")
    if torn:
        parts.append(f"{_listed(names, torn)} may have taken a part of it")
    if len(after) + len(torn) < len(names):
        parts.append("the others are as before it")
    return f"JuliaOptimizer: {'; '.join(parts)}. To have all at one step, load a checkpoint."


def _listed(names: list[Any], places: list[int]) -> str:
    """Such as "parameters 0 to 5, 9"."""
    spans = []
    for _, pairs in itertools.groupby(enumerate(sorted(places)), lambda pair: pair[1] - pair[0]):
        first, *rest = (repr(names[place]) for _, place in pairs)
        spans.append(f"{first} to {rest[-1]}" if rest else first)
    return f"parameter{'s' * (len(places) > 1)} {', '.join(spans)}"
