"""Keeping a loss with derivatives inside it away from the norms whose gradient torch gets wrong.

Those are second derivatives through layer, batch or instance norm, a first one by the weights of a
weight norm, and any in forward mode. Neither kind leaves a sure mark in the loss's graph, and torch
has no hook for them, so its two ways into them are wrapped. `plain_forms.py` has the right forms.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from pybridge import _torch_private as private
from pybridge._autograd.nodes import nodes_from
from pybridge._objective.plain_forms import PlainNorms

_MOST_PLACES = 10_000


class WrongNorms(RuntimeError):
    def __str__(self) -> str:
        return (
            f"the loss takes derivatives through {self.args[0]}, and torch's gradient of those is "
            "wrong. Use torch.nn's own layer for it, outside TorchScript."
        )


class _Thread(threading.local):
    norms: "Norms | None" = None  # of the loss that is running


_thread = _Thread()


class Norms:
    """Runs one Objective's loss."""

    def __init__(self) -> None:
        _wrap_torch()
        self.are_plain = False
        self._start, self._wrong = 0, ""
        self._safe: set[int] = set()  # places in the loss, by the number of nodes made before them
        self._modes: list[PlainNorms] = []

    def run(self, loss: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        """Raises `WrongNorms` if it must run again, with `are_plain`."""
        outer, depth = _thread.norms, len(self._modes)
        self._start, self._wrong = private.nodes_made(), ""
        try:
            _thread.norms = self
            if self.are_plain:
                self.enter_plain()
            result = loss(*args, **keywords)
        finally:
            _thread.norms = outer
            while len(self._modes) > depth:
                self.leave_plain()
        if self._wrong:
            raise WrongNorms(self._wrong)
        return result

    def enter_plain(self) -> None:
        self._modes.append(PlainNorms().__enter__())  # type: ignore[no-untyped-call]

    def leave_plain(self) -> None:
        if self._modes:
            self._modes.pop().__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def before_derivative(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        """Walking the graph would slow every step, so it is done once for each place."""
        place = private.nodes_made() - self._start
        if self._wrong or place in self._safe:
            return
        self._wrong = _wrong_node(outputs, inputs)
        if not self._wrong and len(self._safe) < _MOST_PLACES:
            self._safe.add(place)


def _wrong_node(outputs: Sequence[Any], inputs: Sequence[Any]) -> str:
    """With no `inputs`, the derivative is by every leaf."""

    def node_of(end: Any) -> Any:
        return (torch.autograd.graph.get_gradient_edge(end) if torch.is_tensor(end) else end).node

    for node in nodes_from(x.grad_fn if torch.is_tensor(x) else x.node for x in outputs):
        name = type(node).__name__
        if "NormBackwardBackward" in name:
            return name
        if name.startswith("WeightNormInterface"):
            wanted = {node_of(x) for x in inputs if getattr(x, "requires_grad", True)}
            if not inputs or wanted & nodes_from([node]):
                return name
    return ""


@functools.cache
def _wrap_torch() -> None:
    engine = getattr(torch.autograd, private.BACKWARD_ENGINE)
    enter, leave = forward_ad.enter_dual_level, forward_ad.exit_dual_level

    def run_backward(*args: Any, **options: Any) -> Any:
        if _thread.norms:
            outputs, _seeds, _retains, creates_graph, *rest = args
            if creates_graph:
                _thread.norms.before_derivative(outputs, rest[0] if rest else options["inputs"])
        return engine(*args, **options)

    @functools.wraps(enter)
    def enter_forward_mode() -> Any:
        level = enter()  # type: ignore[no-untyped-call]
        if _thread.norms:
            _thread.norms.enter_plain()
        return level

    @functools.wraps(leave)
    def leave_forward_mode(**options: Any) -> None:
        leave(**options)  # type: ignore[no-untyped-call]
        if _thread.norms:
            _thread.norms.leave_plain()

    setattr(torch.autograd, private.BACKWARD_ENGINE, run_backward)
    forward_ad.enter_dual_level, forward_ad.exit_dual_level = enter_forward_mode, leave_forward_mode
