"""Updating each parameter as soon as backward has its whole gradient.

Such a step is right only if the loop does nothing between backward and `step()` that would have
changed it. `Hooks.check_step` sees to that, with the markers of `spent.py`.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from pybridge import _torch_private as private
from pybridge._hosts.signals import Postponed
from pybridge._kernels.shards import is_dtensor
from pybridge._optimizer.offload import Offload
from pybridge._optimizer.spent import Record, Spent, refusal
from pybridge._optimizer.stepper import PATIENCE, Step, Stepper

# By a parameter's id. An optimiser that was replaced may not have been collected yet.
_newest: "weakref.WeakValueDictionary[int, Hooks]" = weakref.WeakValueDictionary()
_living: "weakref.WeakSet[Hooks]" = weakref.WeakSet()


class Hooks:
    """They last as long as their optimiser, and do not keep it alive."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._handles: dict[int, torch.utils.hooks.RemovableHandle] = {}
        self._spent: dict[torch.Tensor, Record] = {}  # in the last pass that reached any
        self._versions: list[int] = []  # of those, when it ended
        self._options: dict[int, Any] = {}  # by group, as it used them
        self._passes = 0  # since the last `step()`
        self._thread: int | None = None  # of the last one
        weakref.finalize(self, _remove, self._handles, self._spent)
        _living.add(self)
        _watch_backward()

    def add(self, group: int, parameters: list[torch.Tensor]) -> None:
        for parameter in parameters:
            if (older := _newest.get(id(parameter))) and id(parameter) in older._handles:
                older._handles.pop(id(parameter)).remove()
            if parameter.requires_grad:
                _newest[id(parameter)] = self
                hook = functools.partial(_on_gradient, weakref.ref(self), group)
                self._handles[id(parameter)] = parameter.register_post_accumulate_grad_hook(hook)

    def reset(self) -> None:
        _take_markers(self._spent)
        self._spent.clear()
        self._options.clear()
        self._passes = 0

    def check_step(self, step: Step) -> None:
        """Raise, unless what backward did is just what `step` would do now."""
        try:
            if self._passes > 1:
                raise refusal(
                    f"each of the {self._passes} backward passes before this step() was a step",
                    "Call step() after each, on a larger batch (gradient_accumulation_steps=1 for "
                    "Hugging Face's Trainer, accumulate_grad_batches=1 for Lightning), or leave "
                    "out in_backward.",
                )
            if not all(_is_marked(p) and not left.is_zeroed for p, left in self._spent.items()):
                raise refusal(
                    "it was too late to zero or replace a gradient before step()",
                    "Freeze that parameter with requires_grad_(False), or leave out in_backward.",
                )
            if self._spent and self._versions != list(map(private.version, self._spent)):
                raise refusal(
                    "a write to them before step() came after the update, not before it",
                    "Write before the forward pass or after step(), or leave out in_backward.",
                )
            if any(self._heeded(step, n) != used for n, used in self._options.items()):
                raise refusal(
                    "it was too late to change an option such as lr before step()",
                    "Set it before backward, and call a scheduler's step() after the optimiser's.",
                )
        finally:
            self.reset()

    def _heeded(self, step: Step, group: int) -> Any:
        return self._stepper.options.heeded(step.options_of(group))

    def _update(self, group: int, parameter: torch.Tensor, current: "_Pass") -> None:
        assert parameter.grad is not None
        step = current.steps.get(self) or self._begin(current)
        if parameter in self._spent:
            raise RuntimeError(
                "in_backward has updated a parameter with a part of its gradient, and another part "
                "has now arrived, as for a weight that reentrant checkpoints share. Pass "
                "use_reentrant=False, or leave out in_backward."
            )
        if group not in self._options:
            self._options[group] = self._heeded(step, group)
        record = Record.of(parameter.grad)
        current.offload.start(step, {group: [parameter]})
        current.offload.update(step, {group: [parameter]})
        if list(getattr(parameter, private.GRADIENT_HOOKS))[-1] != self._handles[id(parameter)].id:
            current.offload.finish()  # A later hook may read the new weights.
        parameter.grad, self._spent[parameter] = None, record

    def _begin(self, current: "_Pass") -> Step:
        self._stepper.optimizer._check_ready(current.signals)
        if not current.steps:  # From here on, Ctrl-C would leave half of the layers updated.
            current.ending.enter_context(current.signals)
        step = current.steps[self] = Step(self._stepper, current.signals, in_backward=True)
        self._spent.clear()
        self._options.clear()
        self._passes, self._thread = self._passes + 1, threading.get_ident()
        current.ending.callback(self._end)
        current.ending.enter_context(step)
        if not any(step.state.values()):  # If there is no room for all, none is updated.
            groups = enumerate(self._stepper.optimizer.param_groups)
            trainable = {n: [p for p in group["params"] if p.requires_grad] for n, group in groups}
            current.offload.start(step, trainable)
        return step

    def _end(self) -> None:
        _mark(self._spent)
        self._versions = list(map(private.version, self._spent))


def _is_marked(parameter: Any) -> bool:
    return isinstance(parameter.grad, Spent)


def _mark(spent: dict[torch.Tensor, Record]) -> None:
    for parameter, record in spent.items():
        if parameter.grad is None:
            parameter.grad = Spent(parameter, record, dtype=getattr(parameter, "grad_dtype", None))


def _take_markers(spent: dict[torch.Tensor, Record]) -> dict[torch.Tensor, Record]:
    taken = {parameter: record for parameter, record in spent.items() if _is_marked(parameter)}
    for parameter in taken:
        parameter.grad = None
    return taken


def _remove(handles: dict[int, torch.utils.hooks.RemovableHandle], spent: Any) -> None:
    _take_markers(spent)
    for handle in handles.values():
        handle.remove()


class _Pass:
    """A call of backward, with any that it makes itself, as a reentrant checkpoint does."""

    def __init__(self) -> None:
        self.steps: dict[Hooks, Step] = {}  # of those that it has reached
        self.offload = Offload()
        self.signals = Postponed(PATIENCE)
        self.ending = contextlib.ExitStack()


class _Thread(threading.local):
    current: _Pass | None = None


_thread = _Thread()


@functools.cache
def _watch_backward() -> None:
    """torch has no hook for the start of a backward pass, nor for its end if it fails."""
    ours = functools.partial(_run_backward, getattr(torch.autograd, private.BACKWARD_ENGINE))
    setattr(torch.autograd, private.BACKWARD_ENGINE, torch.compiler.disable(ours))


def _run_backward(engine: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if not _living or _thread.current or not options.get("accumulate_grad"):
        return engine(*args, **options)
    # Autograd would add to a marker. Another thread's are for its own passes to take.
    ours = [hooks for hooks in list(_living) if hooks._thread == threading.get_ident()]
    taken = {hooks: _take_markers(hooks._spent) for hooks in ours}
    current = _Pass()
    # A device's hooks would run on a thread of autograd's. There a rule has a generator that no
    # seed reaches, and the tasks of `@threads` wait for this thread, which waits for them.
    try:
        with current.ending, torch.autograd.set_multithreading_enabled(False), current.offload:
            _thread.current = current
            return engine(*args, **options)
    except BaseException:
        for hooks in current.steps:  # No step() will follow.
            hooks.reset()
        raise
    finally:
        _thread.current = None
        for hooks in taken.keys() - current.steps:
            _mark(taken[hooks])


def _on_gradient(hooks: "weakref.ref[Hooks]", group: int, parameter: torch.Tensor) -> None:
    if parameter.grad is None or (living := hooks()) is None:
        return
    if torch.is_grad_enabled():
        raise RuntimeError(
            "in_backward cannot be used with create_graph=True, whose graph needs the old weights. "
            "Use torch.autograd.grad for that gradient, or leave out in_backward."
        )
    if _thread.current is None:
        raise RuntimeError(
            "in_backward works in Tensor.backward and torch.autograd.backward. This pass began in "
            "another way, as an Objective's does. Leave out in_backward, or drop that optimiser."
        )
    ranks = torch.distributed
    if (
        ranks.is_available()
        and ranks.is_initialized()
        and ranks.get_world_size() > 1
        and not is_dtensor(parameter)
    ):
        raise RuntimeError(
            "in_backward would use this rank's gradient before it is averaged, as by "
            "DistributedDataParallel. Shard the model with fully_shard, or leave out in_backward."
        )
    living._update(group, parameter, _thread.current)
