"""The parameters that Julia updates as `TorchArray`s, with their state on their own device."""

import collections
from typing import Any

import torch

from pybridge._kernels import shards
from pybridge._kernels.tensors import outline, outline_of_all
from pybridge._memory.moving import align, is_dense, is_misaligned
from pybridge._optimizer.staging import HALF

State = dict[str, Any]


class Resident:
    """A step's work, as units that Julia traces: each is one parameter, or a bundle of them.

    Attributes:
        groups: The options of each group, and how many units it has.
    """

    def __init__(
        self,
        groups: list[tuple[Any, int]],
        parameters: list[torch.Tensor],
        states: list[State],
        *,
        widens: bool,
        is_elementwise: bool,
    ) -> None:
        self._parameters, self._states = parameters, states
        self._widens = widens
        if any(p.is_cpu and is_dense(p) and is_misaligned(p) for p in parameters):
            align(parameters)
        self.groups = []
        self._units: list[list[int]] = []
        kinds = _kinds(parameters, states) if is_elementwise else {}
        start = 0
        for options, count in groups:
            units = collections.defaultdict(list)
            for i in range(start, start + count):
                units[kinds.get(i, i)].append(i)
            self._units += units.values()
            self.groups.append((options, len(units)))
            start += count

    def outlines(self, number: int) -> list[Any]:
        """Of the weights, the gradient and the state: each key, then a flag, then its value."""
        unit = self._units[number]
        if len(unit) == 1:
            weights, gradient, state = self._prepared(unit[0])
            items = [*outline(weights), *outline(gradient)]
        else:
            parameters: list[Any] = [self._parameters[i] for i in unit]
            items = [*outline_of_all(parameters), *outline_of_all([p.grad for p in parameters])]
            state = self._states[unit[0]]
        for key, value in state.items():
            if not isinstance(value, torch.Tensor):
                items += key, False, value
            elif len(unit) == 1:
                items += key, True, *outline(value)
            else:
                items += key, True, *outline_of_all([self._states[i][key] for i in unit])
        return items

    def _prepared(self, index: int) -> tuple[torch.Tensor, torch.Tensor, State]:
        parameter, state = self._parameters[index], self._states[index]
        gradient = parameter.grad
        assert gradient is not None
        is_sharded = shards.is_dtensor(parameter)
        if is_sharded:
            gradient = shards.placed_like(gradient, parameter)
        elif gradient.layout is not torch.strided or gradient.is_conj() or gradient.is_neg():
            gradient = gradient.to_dense().resolve_conj().resolve_neg()
        for key, value in state.items():
            if isinstance(value, torch.Tensor):
                if is_sharded or value.device != parameter.device:
                    value = state[key] = shards.placed_like(value, parameter)
                if self._widens and parameter.dtype in HALF and value.dtype in HALF:
                    state[key] = value.float()
        return parameter, gradient, state

    def store(self, number: int, changed: State, removed: list[str], own: list[str]) -> None:
        """The rule may use an array again, unless its key is in `own`."""
        unit, start = self._units[number], 0
        for index in unit:
            parameter, state = self._parameters[index], self._states[index]
            for key in removed:
                del state[key]
            for key, value in changed.items():
                if isinstance(value, torch.Tensor):
                    with torch.inference_mode(False):
                        if len(unit) > 1:
                            value = value[start : start + parameter.numel()].view(parameter.shape)
                        value = value if key in own and len(unit) == 1 else value.clone()
                        value = shards.placed_like(value, parameter)
                state[key] = value
            start += parameter.numel()


def _kinds(parameters: list[torch.Tensor], states: list[State]) -> dict[int, Any]:
    """By index, for those that can be bundled, what they must have in common."""
    kinds, owners, odd = {}, dict[int, int](), set[int]()
    for i, (parameter, state) in enumerate(zip(parameters, states, strict=True)):
        shape, device, kind = parameter.shape, parameter.device, []
        for key, value in (("", parameter), ("", parameter.grad), *state.items()):
            if not isinstance(value, torch.Tensor):
                kind.append((key, value))
            elif not is_dense(value):
                odd.add(i)
            else:
                kind.append((key, value.dtype))
                if (owner := owners.setdefault(value.untyped_storage()._cdata, i)) != i:
                    odd |= {i, owner}
                fits = value.shape == shape and value.device == device and value.is_contiguous()
                if not fits or value.is_complex() or (key and value.dtype in HALF):
                    odd.add(i)
        if state:  # a first step makes state, which must be each parameter's own
            kinds[i] = device, *kind
    return {i: kind for i, kind in kinds.items() if i not in odd}
