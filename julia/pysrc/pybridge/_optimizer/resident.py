"""The parameters that Julia updates as `TorchArray`s, with their state on their own device."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from pybridge._kernels import shards
from pybridge._kernels.bundles import Bundle, Recording, flat_loop, kinds_of
from pybridge._kernels.compact import Compact
from pybridge._kernels.launches import run_kernels, scratch_bytes
from pybridge._kernels.tensors import outline, outline_of_all
from pybridge._memory.moving import align
from pybridge._optimizer.nesting import State
from pybridge._optimizer.work import Work

Recordings = dict[tuple[int, Any], Recording]  # by the id of a group's options, and by kind


class Resident(Work):
    """Each unit, which Julia traces, is one parameter or a bundle of them.

    `recordings` are shared by the calls of one step, if its rule acts by element.
    """

    def __init__(self, *work: Any, recordings: Recordings | None) -> None:
        super().__init__(*work)
        self._recordings = recordings
        self._reserved: dict[tuple[int, str], tuple[Any, bool]] = {}
        self._compact: dict[int, State] = {}  # by unit: new entries, which its kernels fill
        self._bundled: dict[int, tuple[tuple[int, Any], Recording]] = {}  # by unit, with its key
        align(self.parameters)

    def form_units(self, bundles: bool, sees_axes: bool) -> tuple[bool, tuple[int, ...]]:
        """Whether their state is compact, and how many each group has."""
        self._weights: list[Any] = self.parameters
        if self._open:
            self._weights = [self._extended(i, p) or p for i, p in enumerate(self.parameters)]
        kinds = kinds_of(self._weights, self.gradients, self.states, sees_axes) if bundles else {}
        self.units, self.done, self._compact, self._bundled = [], None, {}, {}
        counts, start = [], 0
        for options, count in self.groups:
            units = collections.defaultdict(list)
            for i in range(start, start + count):
                units[kinds.get(i, i)].append(i)
            for number, (kind, unit) in enumerate(units.items(), len(self.units)):
                if len(unit) > 1 or (unit[0] in kinds and self._recordings is not None):
                    self._bundled[number] = (id(options), kind), Recording()
            self.units += units.values()
            counts.append(len(units))
            start += count
        return bool(self.manner.bits.state), tuple(counts)

    def repeat(self) -> bool:
        """Take the step with no trace, if each unit is of a kind that has one. Says whether."""
        if not self._recordings:
            return False
        self.form_units(bundles=True, sees_axes=False)
        known = [self._recordings[k] for k, _ in self._bundled.values() if k in self._recordings]
        if len(known) < len(self.units):
            return False
        self.check_room(0)
        for number, recording in enumerate(known):
            self.note_progress(number, torn=[number])
            bundles = list(self._bundles(number))
            for text, scalars, columns in recording.kernels:
                run_kernels([(text, scalars, [flat_loop([bundles[i] for i in columns])])], True)
            self.store(number, recording.changed, [])
        self.note_progress(len(known), torn=[])
        return True

    def outlines(self, number: int) -> list[Any]:
        """Of the weights, the gradient and the state: each key, then a flag, then its value."""
        first = self.units[number][0]
        if number in self._bundled:
            state, arrays = self.states[first], map(outline_of_all, self._bundles(number))
        else:
            weights, gradient, state = self._prepared(first)
            arrays = map(outline, [weights, gradient, *filter(_is_array, state.values())])
        items = [*next(arrays), *next(arrays)]
        for key, value in state.items():
            items += (key, True, *next(arrays)) if _is_array(value) else (key, False, value)
        return items

    def _bundles(self, number: int) -> Iterator[Bundle]:
        unit, (_, recording) = self.units[number], self._bundled[number]
        keys = [key for key, value in self.states[unit[0]].items() if _is_array(value)]
        columns = [[self._weights[i] for i in unit], [self.gradients[i] for i in unit]]
        columns += ([self.states[i][key] for i in unit] for key in keys)
        return (Bundle(members, column, recording) for column, members in enumerate(columns))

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
                if number in self._bundled and isinstance(value, torch.Tensor):
                    value = value.view(-1)[start : start + parameter.numel()].view(parameter.shape)
                yield index, key, value
            start += parameter.numel()

    def reserve(self, number: int, changed: State, own: list[str]) -> None:
        """Allocate new state. The rule may use an array again, unless its key is in `own`."""
        for index, key, value in self._parts(number, changed):
            if compact := self._target_for(index, value, self.states[index].get(key)):
                self._reserved[index, key] = compact, False
            elif isinstance(value, torch.Tensor):
                is_own = key in own and number not in self._bundled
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
        index = self.units[number][0]
        like = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
        if number in self._bundled or not (target := self._target_for(index, like, None)):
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
        has_arrays = any(isinstance(value, torch.Tensor) for value in changed.values())
        if number in self._bundled:
            _, recording = self._bundled[number]
            recording.is_whole &= not (has_arrays or removed)
            recording.changed = {} if has_arrays else changed
        if not has_arrays:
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

    def close(self) -> None:
        if self._recordings is not None and self.done == len(self.units):
            self._recordings.update(x for x in self._bundled.values() if x[1].is_whole)
        super().close()

    def undo(self, are_copies: bool) -> tuple[list[int], list[int]]:
        self._reserved.clear()  # or the error's traceback would hold them
        self._compact.clear()
        return super().undo(are_copies)


def _is_array(value: Any) -> bool:
    return isinstance(value, (torch.Tensor, Compact))
