"""Taking a step, whole: state is made first, Ctrl-C waits, and a failure says what it left."""

import itertools
import weakref
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, Self

import torch

from pybridge import _gate
from pybridge._hosts.signals import Postponed
from pybridge._kernels.launches import COMPILE_FROM
from pybridge._memory.moving import is_dense
from pybridge._optimizer.nesting import State
from pybridge._optimizer.options import ForRule, Options
from pybridge._optimizer.resident import Recordings, Resident
from pybridge._optimizer.staging import Staging
from pybridge._optimizer.states import SHARED, Bits
from pybridge._optimizer.work import Manner, Work, outcome

PATIENCE = 10  # seconds, after which a second Ctrl-C ends a step that the first is waiting for
TRACE_FROM = 2**21  # elements on the host, below which Julia's own loops cost less than compiling


# What a rule is called on: each parameter, each group, or each parameter at a change of mode.
Role = Literal["each", "together", "switch"]


class Stepper:
    """A rule of one optimiser, which it does not keep alive. Julia's side is `optimizer.jl`."""

    def __init__(
        self, optimizer: Any, rule: Any, required: tuple[str, ...], role: Role, bits: Bits
    ) -> None:
        self.optimizer, self.role, self.bits = weakref.proxy(optimizer), role, bits
        traits, options, functions = _gate.request("update_rule", rule, required, role)
        self.rule, self.options = rule, Options(*options)
        self.name, self.identity, self.widens, self.is_elementwise, self.starts_ahead = traits
        self.on_arrays, self.on_torch_arrays, self.find_fault = functions
        if any(bits) and not self.widens:
            raise ValueError(
                "with master_bits or state_bits a rule gets Float32, and this one has no method "
                "for that. Declare its arguments as AbstractArray, or leave those options out."
            )


class Arguments(NamedTuple):
    """What a rule is to be called on, a column for each.

    The weights, gradient and state are a parameter's own, or stand in for it or for a piece of it.
    """

    groups: list[int]
    parameters: list[torch.Tensor]
    weights: list[torch.Tensor]
    gradients: list[Any]
    states: list[State]


class Step:
    """One optimiser's part in one `step()`, or else in one backward pass or change of mode.

    It is a context manager, which notes on an error what the step has left.

    Attributes:
        updated: The parameters that have taken it, with their state.
        torn: Those that may have taken a part of it.
    """

    def __init__(
        self, stepper: Stepper, signals: Postponed, *, in_backward: bool, training: bool = True
    ) -> None:
        self.stepper, self._signals, self.in_backward = stepper, signals, in_backward
        self._training = training
        self.on_device: bool = stepper.optimizer._on_device
        self.state: dict[torch.Tensor, State] = stepper.optimizer.state
        self.updated: list[torch.Tensor] = []
        self.torn: list[torch.Tensor] = []
        self._groups: list[dict[str, Any]] = stepper.optimizer.param_groups
        self._options: dict[int, ForRule] = {}
        self._numbers: dict[int, Any] = {}
        self._new: set[torch.Tensor] = set()
        self._recordings: Recordings = {}
        self._is_checked = in_backward
        self._elements: int | None = None

    def options_of(self, group: int) -> ForRule:
        """Read once, since reading a tensor waits for its device."""
        if group not in self._options:
            options = self.stepper.optimizer._options.for_rule(self._groups[group], self._numbers)
            if self.stepper.role == "switch":
                options = options[0] | {"training": self._training}, (), False
            self._options[group] = options
        return self._options[group]

    def elements(self) -> int:
        """Of all the optimiser's parameters."""
        if self._elements is None:
            self._elements = sum(p.numel() for group in self._groups for p in group["params"])
        return self._elements

    def note_new(self, parameters: list[torch.Tensor]) -> None:
        """Those that have no state yet keep what they are given only if they take the step."""
        self._new.update(p for p in parameters if p not in self.state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        for parameter in self._new.difference(self.updated) if self._new else ():
            self.state.pop(parameter, {}).clear()
        if error is not None:
            error.add_note(outcome(self._groups, self.updated, self.torn))

    def is_step(self, only_starts: bool) -> bool:
        """Whether the rule gets gradients."""
        return not only_starts and self.stepper.role != "switch"

    def run(self, given: Arguments, *, only_starts: bool = False, are_copies: bool = False) -> None:
        """One call into Julia. If the weights `are_copies`, those of a failed update are lost.

        A rule that takes its parameters together is given one group.
        """
        work, parameters = self._work(given, only_starts), given.parameters
        try:
            work.open()
            self._call(work, is_part=self.in_backward or are_copies)
        except BaseException:
            after, torn = work.undo(are_copies)
            if not only_starts:
                self.updated += (parameters[i] for i in after if i < len(parameters))
                self.torn += (parameters[i] for i in torn if i < len(parameters))
            raise
        finally:
            work.close()
        self.updated += () if only_starts else parameters

    def _work(self, given: Arguments, only_starts: bool) -> Work:
        stepper, is_new = self.stepper, [False] * len(given.parameters)
        if self._new and not only_starts:  # which writes nothing, and so needs no backup
            is_new = [p in self._new for p in given.parameters]
        if is_together := stepper.role == "together" and bool(given.parameters):
            given, is_new = self._with_shared(given), [*is_new, False]
        counts = [(number, len(list(same))) for number, same in itertools.groupby(given.groups)]
        for number, _ in counts if stepper.role != "switch" else ():
            stepper.options.follow(number, self.options_of(number)[0])
        if not self._is_checked:  # Julia finds fault with any group before it writes.
            counts += ((n, 0) for n in set(range(len(self._groups))).difference(given.groups))
            self._is_checked = True
        groups = [(self.options_of(number), count) for number, count in counts]
        manner = Manner(only_starts, self.is_step(only_starts), is_together, stepper.bits)
        common = groups, given.weights, given.gradients, given.states, is_new, manner
        if self.on_device or self._pays_to_trace(given.weights):
            repeats = stepper.is_elementwise and manner.is_step
            return Resident(*common, recordings=self._recordings if repeats else None)
        return Staging(*common, widens=stepper.widens)

    def _with_shared(self, given: Arguments) -> Arguments:
        """The shared state lies in a parameter's, where every tool for checkpoints finds it."""
        holder = next((x for x in self.state.values() if SHARED in x), given.states[0])
        empty = torch.empty(0, dtype=torch.float32, device=given.weights[0].device)
        more: tuple[Any, ...] = given.groups[0], empty, empty, empty, holder.setdefault(SHARED, {})
        columns: tuple[list[Any], ...] = given
        return Arguments._make([*column, x] for column, x in zip(columns, more, strict=True))

    def _pays_to_trace(self, weights: Iterable[torch.Tensor]) -> bool:
        """On the host, a kernel runs on all of torch's threads, in one pass over memory."""
        return (
            self.stepper.is_elementwise
            and self.elements() >= TRACE_FROM
            and sum(x.numel() for x in weights) >= COMPILE_FROM
            and all(x.is_cpu and x.is_floating_point() and is_dense(x) for x in weights)
        )

    def _call(self, work: Work, *, is_part: bool) -> None:
        while work.done is None:
            try:
                if not isinstance(work, Resident):
                    self.stepper.on_arrays(work.groups, work, work.manner.only_starts, is_part)
                elif not work.repeat():
                    self.stepper.on_torch_arrays(work.groups, work, work.manner.only_starts)
            except KeyboardInterrupt:
                # In a Julia program, Ctrl-C is Julia's, which throws it just before or after.
                if work.done not in (None, len(work.units)):
                    raise
                self._signals.is_interrupted = True
