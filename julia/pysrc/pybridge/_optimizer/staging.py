"""The parameters that Julia cannot update where they are, which it asks for one at a time."""

from typing import Any

import torch

from pybridge import _gate
from pybridge._memory.moving import align, check_memory, is_dense, is_misaligned

HALF = (torch.float16, torch.bfloat16)


class Staging:
    def __init__(self, parameters: list[torch.Tensor], states: list[Any], widens: bool) -> None:
        self._parameters, self._states = parameters, states
        self._widens = widens
        self._shared: dict[torch.device, bool] = {}
        self._copy: torch.Tensor | None = None

    def lists(self) -> tuple[list[Any], ...]:
        return self._parameters, self._states

    def fetch(self, index: int, negated: bool) -> tuple[torch.Tensor, ...]:
        """The weights and the gradient, in a place and a type that the rule can compute with."""
        parameter, state = self._parameters[index], self._states[index]
        assert parameter.grad is not None
        if parameter.is_cpu and is_dense(parameter):
            check_memory(parameter, "a parameter")
            if is_misaligned(parameter):
                align(self._parameters)
        device, dtype = parameter.device, parameter.dtype
        if device not in self._shared:
            self._shared[device] = _gate.shares_memory_of(device)
        if not self._shared[device]:
            device = torch.device("cpu")
        # In bfloat16 0.999 is 1, and in float16 a squared gradient is often 0.
        widen = self._widens and dtype in HALF
        for key, value in state.items():
            if isinstance(value, torch.Tensor):
                narrow = widen and value.dtype in HALF  # as in a checkpoint made without widening
                state[key] = value.to(device, torch.float32 if narrow else value.dtype)
        dtype = torch.float32 if widen else dtype
        values = parameter.to(device, dtype)
        self._copy = None if values is parameter else values
        gradient = parameter.grad.to_dense().to(device, dtype)
        return values, gradient.neg() if negated else gradient

    def write_back(self, index: int) -> None:
        if self._copy is not None:
            self._parameters[index].copy_(self._copy)
            self._copy = None

    def store(self, index: int, changed: dict[str, Any], removed: list[str]) -> None:
        """Copies, since the rule may have given its gradient, or an array that it uses again."""
        state = self._states[index]
        for key in removed:
            del state[key]
        for key, value in changed.items():
            state[key] = value.clone() if isinstance(value, torch.Tensor) else value
