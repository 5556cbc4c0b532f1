"""The parameters that Julia updates as `TorchArray`s, with their state on their own device."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from pybridge._kernels import shards
from pybridge._kernels.bundles import kinds_of
from pybridge._kernels.compact import Compact
from pybridge._kernels.launches import scratch_bytes
from pybridge._kernels.tensors import outline, outline_of_all
from pybridge._memory.moving import align
from pybridge._optimizer.nesting import State
from pybridge._optimizer.work import Work


class Resident(Work):
    """Each unit, which Julia traces, is one parameter or a bundle of them."""

    def __init__(self, *work: Any) -> None:
        super().__init__(*work)
        self._reserved: dict[tuple[int, str], tuple[Any, bool]] = {}
        self._compact: dict[int, State] = {}  # by unit: new entries, which its kernels fill
        align(self.parameters)

    def form_units(self, bundles: bool, sees_axes: bool) -> tuple[bool, tuple[int, ...]]:
        """Whether their state is compact, and how many each group has."""
        self._weights: list[Any] = self.parameters
        if self._open:
            self._weights = [self._extended(i, p) or p for i, p in enumerate(self.parameters)]
        kinds = kinds_of(self._weights, self.gradients, self.states, sees_axes) if bundles else {}
        self.units, self.done, self._compact = [], None, {}
        counts, start = [], 0
        for _, count in self.groups:
            units = collections.defaultdict(list)
            for i in range(start, start + count):
                units[kinds.get(i, i)].append(i)
            self.units += units.values()
            counts.append(len(units))
            start += count
        return bool(self.manner.bits.state), tuple(counts)

    def outlines(self, number: int) -> list[Any]:
        """Of the weights, the gradient and the state: each key, then a flag, then its value."""
        unit = self.units[number]
        if len(unit) == 1:
            weights, gradient, state = self._prepared(unit[0])
            items = [*outline(weights), *outline(gradient)]
        else:
            items = [*outline_of_all([self._weights[i] for i in unit])]
            items += outline_of_all([self.gradients[i] for i in unit])
            state = self.states[unit[0]]
        for key, value in state.items():
            if not isinstance(value, (torch.Tensor, Compact)):
                items += key, False, value
            elif len(unit) == 1:
                items += key, True, *outline(value)
            else:
                items += key, True, *outline_of_all([self.states[i][key] for i in unit])
        return items

    def _prepared(self, index: int) -> tuple[Any, torch.Tensor, State]:
        parameter, state = self.parameters[index], self.states[index]
        gradient = self.gradients[index]
        is_sharded = shards.is_dtensor(parameter)
        if is_sharded:
            gradient = shards.placed_like(gradient, parameter)
        elif gradient.layout is not torch.strided or gradient.is_conj() or gradient.is_neg():
            gradient = gradient.to_dense().resolve_conj().resolve_neg()
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and (is_sharded or value.device != parameter.device):
                state[key] = shards.placed_like(value, parameter)
        return self._weights[index], gradient, state

    def _parts(self, number: int, changed: State) -> Iterator[tuple[int, str, Any]]:
        """Each parameter's index, and each key with that parameter's part of its value."""
        unit, start = self.units[number], 0
        for index in unit:
            parameter = self.parameters[index]
            for key, value in changed.items():
                if len(unit) > 1 and isinstance(value, torch.Tensor):
                    value = value.view(-1)[start : start + parameter.numel()].view(parameter.shape)
                yield index, key, value
            start += parameter.numel()

    def reserve(self, number: int, changed: State, own: list[str]) -> None:
        """Allocate new state. The rule may use an array again, unless its key is in `own`."""
        for index, key, value in self._parts(number, changed):
            if compact := self._target_for(index, value, self.states[index].get(key)):
                self._reserved[index, key] = compact, False
            elif isinstance(value, torch.Tensor):
                is_own = key in own and len(self.units[number]) == 1
                with torch.inference_mode(False):
                    device = self.parameters[index].device
                    room = (
                        None if is_own else torch.empty_like(shards.own_part(value), device=device)
                    )
                    target = (
                        value if room is None else shards.sharded_like(room, value, value.shape)
                    )
                self._reserved[index, key] = target, is_own

    def reserve_compact(self, number: int, key: str, dtype: str, shape: Any) -> Any:
        """The outline of zeros for a new array, or None unless it is to be compact."""
        index, *others = self.units[number]
        like = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
        if others or not (target := self._target_for(index, like, None)):
            return None
        for part in (target.main, target.extra):
            part.zero_()
        self._compact.setdefault(number, {})[key] = target
        return outline(target)

    def check_room(self, nbytes: int) -> None:
        """Run out of memory now, if the kernels' own `nbytes` and their scratch would later."""
        if not nbytes and len(self.parameters) == 1:  # Its first piece would fail before it wrote.
            return
        lengths = collections.defaultdict(list)
        for parameter in self.parameters:
            if not parameter.is_cpu:  # where an allocation that is not used proves nothing
                lengths[parameter.device].append(parameter.numel())
        for device, numbers in lengths.items():
            scratch = scratch_bytes(numbers, is_compact=bool(self.manner.bits.state))
            torch.empty(nbytes + scratch, dtype=torch.uint8, device=device)

    def store(self, number: int, changed: State, removed: list[str]) -> None:
        self._before_storing(self.units[number], changed)
        for index, key in itertools.product(self.units[number], removed):
            del self.states[index][key]
        if number in self._compact:
            self.states[self.units[number][0]].update(self._compact.pop(number))
        if not any(isinstance(value, torch.Tensor) for value in changed.values()):
            for index in self.units[number]:
                self.states[index].update(changed)
            return
        for index, key, value in self._parts(number, changed):
            if isinstance(value, torch.Tensor):
                target, is_own = self._reserved.pop((index, key))
                with torch.inference_mode(False):
                    if type(target) is Compact:
                        value = self._open[index].fill(target, value)
                    else:
                        filled = target if is_own else target.copy_(value)
                        value = shards.placed_like(filled, self.parameters[index])
            self.states[index][key] = value

    def undo(self, are_copies: bool) -> tuple[list[int], list[int]]:
        self._reserved.clear()  # or the error's traceback would hold them
        self._compact.clear()
        return super().undo(are_copies)
