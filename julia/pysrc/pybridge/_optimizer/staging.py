"""The parameters that Julia updates as its own kind of array, and copies of any that it cannot."""

from typing import Any

import torch

from pybridge import _gate
from pybridge._memory.moving import align, check_memory, is_dense, is_misaligned
from pybridge._optimizer.work import Work

HALF = (torch.float16, torch.bfloat16)


class Staging(Work):
    def __init__(self, *work: Any, widens: bool) -> None:
        super().__init__(*work)
        self.units = [[index] for index in range(len(self.parameters))]
        self._widens = widens
        self._shared: dict[torch.device, bool] = {}
        self._copy: torch.Tensor | None = None

    def lists(self) -> tuple[list[Any], ...]:
        return self.parameters, self.gradients, self.states

    def fetch(self, index: int, negated: bool) -> tuple[torch.Tensor, torch.Tensor, str]:
        """The weights and gradient, as the rule can compute with them, and the weights' dtype."""
        parameter, state = self.parameters[index], self.states[index]
        if parameter.is_cpu and is_dense(parameter):
            check_memory(parameter, "a parameter")
            if is_misaligned(parameter):
                align(self.parameters)
        device, dtype = parameter.device, parameter.dtype
        if device not in self._shared:
            self._shared[device] = _gate.shares_memory_of(device)
        if not self._shared[device]:
            device = torch.device("cpu")
        for key, value in state.items():
            if isinstance(value, torch.Tensor):
                state[key] = value.to(device)
        name = str(dtype).removeprefix("torch.")
        # In bfloat16 0.999 is 1, and in float16 a squared gradient is often 0.
        dtype = torch.float32 if self._widens and dtype in HALF else dtype
        values = parameter.to(device, dtype)
        if self.only_starts:
            return values, values, name
        if device.type != "cpu":  # where CUDA.jl puts the state
            self.back_up(index + 1)
        self._copy = None if values is parameter else values
        gradient = self.gradients[index].to_dense().to(device, dtype)
        return values, gradient.neg() if negated else gradient, name

    def is_written_aside(self, index: int) -> bool:
        return self._copy is not None

    def write_back(self, index: int) -> None:
        if self._copy is not None:
            self.parameters[index].copy_(self._copy)
            self._copy = None

    def store(self, index: int, changed: dict[str, Any], removed: list[str]) -> None:
        """Copies, since the rule may have given its gradient, or an array that it uses again."""
        copies = {k: v.clone() for k, v in changed.items() if isinstance(v, torch.Tensor)}
        state = self.states[index]
        for key in removed:
            del state[key]
        state.update(changed | copies)
