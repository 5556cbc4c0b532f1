"""The parameters that Julia updates as its own kind of array, and copies of any that it cannot."""

from typing import Any, NamedTuple

import torch

from pybridge import _gate
from pybridge._kernels.compact import Compact
from pybridge._kernels.launches import decoded, encode
from pybridge._memory.moving import align, check_memory, is_dense, is_misaligned
from pybridge._optimizer.states import HALF
from pybridge._optimizer.work import Work


class _Copies(NamedTuple):
    """What the rule has of one parameter, from `fetch` to `write_back`."""

    weights: torch.Tensor
    extended: Compact | None  # from which those were decoded
    compact: dict[str, Compact]  # the entries for which the state now has float32 arrays


class Staging(Work):
    def __init__(self, *work: Any, widens: bool) -> None:
        super().__init__(*work)
        self.units = [[index] for index in range(len(self.parameters))]
        self._widens = widens
        self._shared: dict[torch.device, bool] = {}
        self._copies: dict[int, _Copies] = {}

    def lists(self) -> tuple[Any, ...]:
        """And whether Julia may borrow ordinary tensors straight from them, with no `fetch`."""
        is_direct = self.manner.is_step and not self.manner.bits.state
        return self.parameters, self.gradients, self.states, is_direct

    def home(self, index: int) -> torch.device:
        if (device := self.parameters[index].device) not in self._shared:
            self._shared[device] = _gate.shares_memory_of(device)
        return device if self._shared[device] else torch.device("cpu")

    def fetch(self, index: int, negated: bool) -> tuple[torch.Tensor, torch.Tensor, str]:
        """The weights and gradient, as the rule can compute with them, and the weights' dtype."""
        parameter, state = self.parameters[index], self.states[index]
        if parameter.is_cpu and is_dense(parameter):
            check_memory(parameter, "a parameter")
            if is_misaligned(parameter):
                align(self.parameters)
        device, dtype = self.home(index), parameter.dtype
        # In bfloat16 0.999 is 1, and in float16 a squared gradient is often 0.
        dtype = torch.float32 if self._widens and dtype in HALF else dtype
        weights = parameter.to(device)
        extended = self._extended(index, weights)
        values = decoded(extended) if extended else weights.to(dtype)
        compact = {key: value for key, value in state.items() if type(value) is Compact}
        self._copies[index] = _Copies(values, extended, compact)
        for key, value in state.items():
            if isinstance(value, torch.Tensor | Compact):
                state[key] = decoded(value) if isinstance(value, Compact) else value.to(device)
        name = str(dtype if extended else parameter.dtype).removeprefix("torch.")
        if device.type != "cpu" and not self.manner.only_starts:  # where CUDA.jl puts the state
            self.back_up(index + 1)
        if not self.manner.is_step:
            return values, values, name
        if is_dense(gradient := self.gradients[index].to_dense()):
            check_memory(gradient, "a gradient")
        gradient = gradient.to(device, dtype)
        return values, gradient.neg() if negated else gradient, name

    def is_written_aside(self, index: int) -> bool:
        return index in self._copies and self._copies[index].weights is not self.parameters[index]

    def write_back(self, index: int) -> None:
        parameter, state = self.parameters[index], self.states[index]
        values, extended, compact = self._copies[index]
        targets = {key: self._target_for(index, x, compact.get(key)) for key, x in state.items()}
        del self._copies[index]
        for key, target in targets.items():
            if target:
                state[key] = self._open[index].fill(target, state[key])
        if extended:
            encode(extended, values)
            values = extended.main
        if values is not parameter and not self.manner.only_starts:
            parameter.copy_(values)

    def close(self) -> None:
        for index, copies in self._copies.items():  # whose update has failed
            self.states[index].update(copies.compact)
        self._copies.clear()
        super().close()

    def store(self, index: int, changed: dict[str, Any], removed: list[str]) -> None:
        """Copies, since the rule may have given its gradient, or an array that it uses again."""
        copies = {k: v.clone() for k, v in changed.items() if isinstance(v, torch.Tensor)}
        state = self.states[index]
        self._before_storing([index], changed)
        for key in removed:
            del state[key]
        state.update(changed | copies)
