"""A torch optimiser whose update runs in Julia."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from pybridge import _gate
from pybridge._calls import JuliaValue
from pybridge._errors import JuliaError
from pybridge._hosts.signals import Postponed
from pybridge._kernels import shards
from pybridge._optimizer import checkpoints
from pybridge._optimizer.in_backward import Hooks
from pybridge._optimizer.offload import Offload
from pybridge._optimizer.options import Options, check_keywords, required_of
from pybridge._optimizer.spent import Spent
from pybridge._optimizer.staging import HALF
from pybridge._optimizer.stepper import PATIENCE, Step, Stepper


class JuliaOptimizer(torch.optim.Optimizer):
    """A ``torch.optim.Optimizer`` whose update rule is written in Julia.

    Args:
        params: Parameters or parameter groups, as for any torch optimiser.
        rule: An Optimisers.jl rule, or a function that updates one parameter in place:
            ``rule(x, dx; options...)`` or ``rule(x, dx, state; options...)``. `state` is a
            ``Dict{String,Any}`` of arrays and numbers that lasts from step to step.
        on_device: Whether the rule gets ``TorchArray``s, so that it runs as torch's kernels and
            its state lives where the parameters are. DTensors are always updated that way.
        in_backward: Whether each parameter is updated, and its gradient dropped, as soon as
            backward has that gradient. Then every backward pass is a step, and a loop that clips,
            scales or accumulates gradients raises RuntimeError in its first one.
        **options: Defaults for the groups. A function gets those that it declares as keywords.
            An Optimisers.jl rule has its own fields as options, with torch's names for ``eta``
            (``lr``), ``beta`` (``betas``), ``epsilon`` (``eps``) and ``lambda``
            (``weight_decay``). They keep Optimisers.jl's meaning, and a warning says where that
            is not torch's. ``maximize`` works with every rule, ``foreach`` and ``fused`` change
            nothing, and ``capturable`` and ``differentiable`` are refused.

    The state lives in torch tensors. Without `on_device`, parameters that Julia cannot reach are
    copied to the host and back at each step, and their state stays on the host. A rule gets
    float16 and bfloat16 parameters as Float32, so state that it makes like them is in float32.

    Ctrl-C waits for the end of a step. Any other error has a note that says which parameters took
    the step.
    """

    __module__ = "pybridge"

    def __init__(
        self,
        params: ParamsT,
        rule: Any,
        *,
        on_device: bool = False,
        in_backward: bool = False,
        **options: Any,
    ) -> None:
        if isinstance(rule, torch.Tensor) or not (callable(rule) or isinstance(rule, JuliaValue)):
            raise TypeError(
                f"the rule must be a Julia value, not a {type(rule).__name__}. Make one with "
                'pybridge.seval, as in seval("using Optimisers; Adam()").'
            )
        if not (isinstance(on_device, bool) and isinstance(in_backward, bool)):
            raise TypeError("on_device and in_backward are each True or False.")
        self._stepper = Stepper(self, rule, required_of(options))
        self._on_device = on_device
        self._hooks: Hooks | None = None
        check_keywords(options, self._options.own)
        self._options.remark_on(options)
        super().__init__(params, self._options.own | options)
        if in_backward:
            self._hook_parameters()

    @property
    def _options(self) -> Options:
        return self._stepper.options

    def _hook_parameters(self) -> None:
        self._hooks = Hooks(self._stepper)
        for number, group in enumerate(self.param_groups):
            self._hooks.add(number, group["params"])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):  # or torch refuses it
            self._options.check(self.defaults | param_group)
            given = list(param_group)  # before torch adds the defaults
        super().add_param_group(param_group)
        self.param_groups[-1] = self._options.with_hint(param_group)
        self._on_device |= any(map(shards.is_dtensor, param_group["params"]))
        if self._hooks:
            self._hooks.add(len(self.param_groups) - 1, param_group["params"])
        self._options.remark_on({name: param_group[name] for name in given})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, after calling `closure` if it is given."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_in_julia()
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step_in_julia(self) -> None:
        signals = Postponed(PATIENCE)
        step = Step(self._stepper, signals, in_backward=False)
        if self._hooks:
            self._hooks.check_step(step)
        members = {
            number: [p for p in group["params"] if p.grad is not None]
            for number, group in enumerate(self.param_groups)
        }
        if any(type(p.grad) is Spent for some in members.values() for p in some):
            raise RuntimeError(
                "another optimiser, with in_backward=True, has already used these gradients. "
                "Delete it, and run backward again."
            )
        with signals:
            with step, Offload() as offload:
                offload.start(step, members)
                offload.update(step, members)
            for some in members.values() if self._hooks else ():
                for parameter in some:
                    parameter.grad = None  # or the next backward pass would use it again

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        """torch's usual entries, with ``format_version`` and what says whose state this is.

        It holds only tensors and plain values, so it loads with ``weights_only=True``.
        """
        ours = {
            "format_version": checkpoints.FORMAT_VERSION,
            "rule": self._stepper.name,
            "identity": self._stepper.identity,
            "dtypes": [checkpoints.dtypes_of(self.state.get(p, {})) for p in self._parameters()],
            "shapes": [list(parameter.shape) for parameter in self._parameters()],
        }
        # As the first of the hooks, so that the user's see all of it.
        with self.register_state_dict_post_hook(lambda _, saved: saved | ours, prepend=True):
            result: dict[str, Any] = checkpoints.with_origin(super().state_dict(), ours)
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a `state_dict` of the same kind of rule. A refused one changes nothing."""
        if not isinstance(state_dict, Mapping):
            checkpoints.check_origin(state_dict, self._stepper.name, self._stepper.identity)
        loaded: dict[Any, Any] = {}

        # torch would cast the state to the parameter's dtype and share the caller's tensors. So it
        # is taken out after the user's last pre-hook, and put in before the first post-hook.
        def take_out(_: Any, saved: Any) -> dict[str, Any]:
            loaded.update(self._checked_state(checkpoints.with_origin(saved, state_dict)))
            # An option that the checkpoint lacks had the rule's own value.
            groups = [self._options.own | group for group in saved["param_groups"]]
            return {"state": {}, "param_groups": groups}

        def put_in(_: Any) -> None:
            self.state.update(loaded)
            self._options.start_anew()
            if self._hooks:
                self._hooks.reset()

        before = self.state, self.param_groups
        try:
            with (
                self.register_load_state_dict_pre_hook(take_out),
                self.register_load_state_dict_post_hook(put_in, prepend=True),
            ):
                super().load_state_dict(dict(state_dict))
        except BaseException:
            self.state, self.param_groups = before
            raise

    def _checked_state(self, saved: Any) -> dict[Any, Any]:
        is_distributed = checkpoints.is_distributed(saved)
        if not is_distributed:
            checkpoints.check_origin(saved, self._stepper.name, self._stepper.identity)
        states, others = checkpoints.states_of(saved, self.param_groups)
        if is_distributed:
            checkpoints.check_keys(states, [self.state.get(p) for p in self._parameters()])
        self._check_with_rule(saved["param_groups"], states)
        loaded: dict[Any, Any] = {}
        dtypes = checkpoints.saved_dtypes(saved, len(states))
        for parameter, state, chosen in zip(self._parameters(), states, dtypes, strict=True):
            if is_distributed:
                chosen = checkpoints.dtypes_of(self.state.get(parameter, {}))
            if state is not None:
                loaded[parameter] = {
                    key: self._copied(value, parameter, chosen.get(key))
                    for key, value in state.items()
                }
        return others | loaded

    def _copied(self, value: Any, parameter: torch.Tensor, chosen: str | None) -> Any:
        """`chosen` is the type that the rule gave this entry, if that is known."""
        if not isinstance(value, torch.Tensor):
            return value
        if self._on_device or shards.is_dtensor(value):
            value = shards.placed_like(value.detach(), parameter)
        reaches = self._on_device or _gate.shares_memory_of(parameter.device)
        # Half-precision state that the rule did not ask for is from a run that did not widen.
        widens = self._stepper.widens and parameter.dtype in HALF and value.dtype in HALF
        dtype = torch.float32 if widens and chosen != str(value.dtype) else value.dtype
        return value.detach().to(parameter.device if reaches else "cpu", dtype, copy=True)

    def _check_with_rule(self, groups: list[dict[str, Any]], states: list[Any]) -> None:
        outlines = [
            (
                {key: _outline(value) for key, value in (state or {}).items()},
                parameter.is_complex(),
                tuple(parameter.shape),
            )
            for parameter, state in zip(self._parameters(), states, strict=True)
        ]
        try:
            fault = self._stepper.find_fault(list(map(self._options.for_rule, groups)), outlines)
        except JuliaError as error:
            fault = f"the rule refuses its options ({error.message})"
        except ValueError as error:
            fault = f"the rule refuses its options ({error})"
        if fault is not None:
            raise checkpoints.unfit(fault)

    def __getstate__(self) -> dict[str, Any]:
        """As with torch's optimisers, a copy has none of the hooks that were registered."""
        mode = {"on_device": self._on_device, "in_backward": self._hooks is not None}
        return super().__getstate__() | {"rule": self._stepper.rule, **mode}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state, is_copy = dict(state), "rule" in state  # or it is torch's load_state_dict that calls
        if is_copy:
            self._stepper = Stepper(self, state.pop("rule"), ())
            self._on_device, self._hooks = state.pop("on_device"), None
        in_backward = state.pop("in_backward", False)
        super().__setstate__(state)
        self.param_groups[:] = map(self._options.with_hint, self.param_groups)
        if in_backward:
            self._hook_parameters()


def _outline(value: Any) -> Any:
    return tuple(value.shape) if isinstance(value, torch.Tensor) else value
