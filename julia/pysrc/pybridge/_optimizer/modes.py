"""`train()` and `eval()`, for a rule whose weights to train at are not its weights to evaluate."""

from typing import Any

import torch

from pybridge._hosts.signals import Postponed
from pybridge._optimizer.offload import Offload
from pybridge._optimizer.states import is_blank
from pybridge._optimizer.stepper import PATIENCE, Step, Stepper

MODE = "train_mode"  # in each group, and so in every kind of checkpoint


class Switch:
    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        self._ahead: set[torch.Tensor] = set()  # in another mode than their group, after a failure

    def forget_failure(self) -> None:
        self._ahead.clear()

    def check_training(self) -> None:
        groups = self.stepper.optimizer.param_groups
        if self._ahead or not all(group.get(MODE, True) for group in groups):
            raise RuntimeError(
                "this optimiser is in eval mode, where the model has the weights to evaluate. "
                "Nothing has changed. Call optimizer.train() before the forward pass of a step."
            )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def set_mode(self, training: bool) -> None:
        groups: list[dict[str, Any]] = self.stepper.optimizer.param_groups
        members = {
            number: [p for p in g["params"] if g.get(MODE, True) ^ (p in self._ahead) ^ training]
            for number, g in enumerate(groups)
        }
        signals = Postponed(PATIENCE)
        step = Step(self.stepper, signals, in_backward=False, training=training)
        new = [p for some in members.values() for p in some if p not in step.state]
        with signals:
            try:
                with step, Offload() as offload:
                    if any(members.values()):
                        offload.update(step, members)
            finally:
                self._ahead ^= set(step.updated)
                for parameter in new:
                    if is_blank(step.state.get(parameter)):
                        step.state.pop(parameter, None)
            self._ahead.clear()
            for group in groups:
                group[MODE] = training
