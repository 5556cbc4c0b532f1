"""The parameters that Julia updates as `TorchArray`s, with their state on their own device."""

from typing import Any

import torch

from pybridge._kernels import shards
from pybridge._kernels.tensors import outline
from pybridge._memory.moving import align, is_dense, is_misaligned
from pybridge._optimizer.staging import HALF


class Resident:
    def __init__(self, parameters: list[torch.Tensor], states: list[Any], widens: bool) -> None:
        self._parameters, self._states = parameters, states
        self._widens = widens

    def outlines(self, index: int) -> list[Any]:
        """Of the weights and the gradient. Then each key, and True and an outline or False and a value."""
        parameter, state = self._parameters[index], self._states[index]
        gradient = parameter.grad
        assert gradient is not None
        if parameter.is_cpu and is_dense(parameter) and is_misaligned(parameter):
            align(self._parameters)
        is_sharded = shards.is_dtensor(parameter)
        if is_sharded:
            gradient = shards.placed_like(gradient, parameter)
        elif gradient.layout is not torch.strided or gradient.is_conj() or gradient.is_neg():
            gradient = gradient.to_dense().resolve_conj().resolve_neg()
        items = [*outline(parameter), *outline(gradient)]
        for key, value in state.items():
            if isinstance(value, torch.Tensor):
                if is_sharded or value.device != parameter.device:
                    value = state[key] = shards.placed_like(value, parameter)
                if self._widens and parameter.dtype in HALF and value.dtype in HALF:
                    value = state[key] = value.float()
                items += key, True, *outline(value)
            else:
                items += key, False, value
        return items

    def store(
        self, index: int, changed: dict[str, Any], removed: list[str], own: list[str]
    ) -> None:
        """The rule may use an array again, unless its key is in `own`."""
        state = self._states[index]
        for key in removed:
            del state[key]
        for key, value in changed.items():
            if isinstance(value, torch.Tensor):
                with torch.inference_mode(False):
                    value = value if key in own else value.clone()
                    value = shards.placed_like(value, self._parameters[index])
            state[key] = value
