"""Taking a step, whole: state is made first, Ctrl-C waits, and a failure says what it left."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from pybridge import _gate
from pybridge._hosts.signals import Postponed
from pybridge._optimizer.options import Options
from pybridge._optimizer.resident import Resident
from pybridge._optimizer.staging import Staging
from pybridge._optimizer.work import Work, outcome

PATIENCE = 10  # seconds, after which a second Ctrl-C ends a step that the first is waiting for

Members = dict[int, list[torch.Tensor]]  # by the number of their group


class Stepper:
    """The rule of one optimiser, which it does not keep alive. Julia's side is `optimizer.jl`."""

    def __init__(self, optimizer: Any, rule: Any, required: tuple[str, ...]) -> None:
        self._optimizer = weakref.proxy(optimizer)
        traits, options, functions = _gate.request("update_rule", rule, required)
        self.rule, self.options = rule, Options(*options)
        self.name, self.identity, self.widens, self._is_elementwise, self._starts_ahead = traits
        self._step_on_host, self._step_on_device, self.find_fault = functions
        self._left: tuple[list[torch.Tensor], list[torch.Tensor]] = [], []  # updated, and torn

    def heeded_options(self, group: int) -> Any:
        return self.options.heeded(self._optimizer.param_groups[group])

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, members: Members, signals: Postponed, *, is_whole: bool) -> None:
        """One that is not `is_whole` is one of many in a backward pass."""
        groups = self._for_rule(members)
        for (number, some), (options, _) in zip(members.items(), groups, strict=True):
            if some:
                self.options.follow(number, options[0])
        parameters = [p for some in members.values() for p in some]
        is_new = [p not in self._optimizer.state for p in parameters]
        work = None
        try:
            if any(is_new):
                self._start(members, signals)
            # Autograd cannot see Julia's write, so a graph made before it would go unchallenged.
            torch.autograd.graph.increment_version(parameters)
            work = self._work(groups, parameters, is_new, only_starts=False)
            self._run(work, signals, is_whole)
        except BaseException:
            with torch.no_grad():
                after, torn = work.undo() if work else ([], [])
            self._left = [parameters[i] for i in after], [parameters[i] for i in torn]
            is_kept = set(after).__contains__
            self.forget(p for i, p in enumerate(parameters) if is_new[i] and not is_kept(i))
            raise

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def start_all(self, signals: Postponed) -> list[torch.Tensor]:
        """Before the first backward pass updates any. Returns those that it has given state."""
        if not self._starts_ahead or any(self._optimizer.state.values()):
            return []
        members = {
            number: [p for p in group["params"] if p.requires_grad]
            for number, group in enumerate(self._optimizer.param_groups)
        }
        return self._start(members, signals)

    def _start(self, members: Members, signals: Postponed) -> list[torch.Tensor]:
        """Make the first state of those that have none, if the rule can without taking a step."""
        state = self._optimizer.state
        new = {number: [p for p in some if p not in state] for number, some in members.items()}
        parameters = [p for some in new.values() for p in some]
        if self._starts_ahead and parameters:
            is_new = [False] * len(parameters)  # Nothing is written, so nothing needs a backup.
            work = self._work(self._for_rule(new), parameters, is_new, only_starts=True)
            try:
                self._run(work, signals, True)
            except BaseException:
                work.undo()
                self.forget(parameters)
                raise
        return parameters

    def forget(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            self._optimizer.state.pop(parameter, {}).clear()

    def explain(self, error: BaseException, earlier: Iterable[torch.Tensor] = ()) -> None:
        """Note on `error` what the step has left, of which `earlier` were updated before it."""
        (after, torn), self._left = self._left, ([], [])
        places: dict[torch.Tensor, int] = {}
        names: list[Any] = []
        for group in self._optimizer.param_groups:
            names += group.get("param_names") or range(
                len(names), len(names) + len(group["params"])
            )
            places |= {p: place for place, p in enumerate(group["params"], len(places))}
        updated = [places[p] for p in (*earlier, *after)]
        error.add_note(outcome(names, updated, [places[p] for p in torn]))

    def _for_rule(self, members: Members) -> list[tuple[Any, int]]:
        groups = self._optimizer.param_groups
        return [(self.options.for_rule(groups[n]), len(some)) for n, some in members.items()]

    def _work(
        self,
        groups: list[tuple[Any, int]],
        parameters: list[torch.Tensor],
        is_new: list[bool],
        *,
        only_starts: bool,
    ) -> Work:
        state = self._optimizer.state
        common = groups, parameters, [state[p] for p in parameters], is_new, only_starts
        if self._optimizer._on_device:
            return Resident(*common, is_elementwise=self._is_elementwise)
        return Staging(*common, widens=self.widens)

    @torch.no_grad()
    def _run(self, work: Work, signals: Postponed, is_whole: bool) -> None:
        while work.done is None:
            try:
                if isinstance(work, Resident):
                    self._step_on_device(work.groups, work, work.only_starts)
                else:
                    self._step_on_host(work.groups, work, work.only_starts, is_whole)
            except KeyboardInterrupt:
                # In a Julia program, Ctrl-C is Julia's, which throws it just before or after.
                if work.done not in (None, len(work.units)):
                    raise
                signals.is_interrupted = True
