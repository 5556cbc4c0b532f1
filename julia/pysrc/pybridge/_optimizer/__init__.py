"""A torch optimiser whose update runs in Julia. Julia's side is `optimizer.jl`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from pybridge import _gate
from pybridge._calls import JuliaValue
from pybridge._errors import JuliaError
from pybridge._kernels import shards
from pybridge._optimizer import checkpoints
from pybridge._optimizer.in_backward import Hooks
from pybridge._optimizer.options import Options, check_keywords, required_of
from pybridge._optimizer.resident import Resident
from pybridge._optimizer.staging import Staging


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
            backward has that gradient. Then every backward pass is a step.
        **options: Defaults for the groups. A function gets those that it declares as keywords.
            An Optimisers.jl rule has its own fields as options, with torch's names for ``eta``
            (``lr``), ``beta`` (``betas``), ``epsilon`` (``eps``) and ``lambda``
            (``weight_decay``). They keep Optimisers.jl's meaning, and a warning says where that
            is not torch's. ``maximize`` works with every rule, ``foreach`` and ``fused`` change
            nothing, and ``capturable`` and ``differentiable`` are refused.

    The state lives in torch tensors. Without `on_device`, parameters that Julia cannot reach are
    copied to the host and back at each step, and their state stays on the host. A rule gets
    float16 and bfloat16 parameters as Float32, so their state is in float32.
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
        self._take_rule(rule, required_of(options))
        self._on_device = on_device
        self._hooks: Hooks | None = None
        check_keywords(options, self._options.own)
        self._options.remark_on(options)
        super().__init__(params, self._options.own | options)
        if in_backward:
            self._hook_parameters()

    def _take_rule(self, rule: Any, required: tuple[str, ...]) -> None:
        traits, options, functions = _gate.request("update_rule", rule, required)
        self._rule, self._options = rule, Options(*options)
        self._name, self._widens, self._is_elementwise = traits
        self._step_all, self._step_on_device, self._find_fault = functions

    def _hook_parameters(self) -> None:
        self._hooks = Hooks(self._update_one)
        for number, group in enumerate(self.param_groups):
            self._hooks.add(number, group["params"])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):  # or torch refuses it
            self._options.check(self.defaults | param_group)
            given = list(param_group)  # before torch adds the defaults
        super().add_param_group(param_group)
        self._on_device |= any(map(shards.is_dtensor, param_group["params"]))
        if self._hooks:
            self._hooks.add(len(self.param_groups) - 1, param_group["params"])
        self._options.remark_on({name: param_group[name] for name in given})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, after calling `closure` if it is given."""
        loss = None
        if closure is not None:
            if self._hooks:
                raise ValueError(
                    "an in_backward optimiser takes no closure: each backward pass is already a "
                    "step. Call the closure yourself, or leave out in_backward."
                )
            with torch.enable_grad():
                loss = closure()
        groups = []
        parameters: list[torch.Tensor] = []
        for number, group in enumerate(self.param_groups):
            members = [p for p in group["params"] if p.grad is not None]
            groups.append((number, len(members)))
            parameters += members
        self._update(groups, parameters, is_whole=True)
        for parameter in parameters if self._hooks else ():
            parameter.grad = None  # or the next backward pass would use it again
        return loss

    def _update_one(self, group: int, parameter: torch.Tensor) -> None:
        self._update([(group, 1)], [parameter], is_whole=False)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _update(self, counts: list[Any], parameters: list[torch.Tensor], *, is_whole: bool) -> None:
        """`counts` has each group's number, and how many of `parameters` are in it."""
        groups = []
        for number, count in counts:
            options = self._options.for_rule(self.param_groups[number])
            if count:
                self._options.follow(number, options[0])
            groups.append((options, count))
        # Autograd cannot see Julia's write, so a graph made before it would go unchallenged.
        torch.autograd.graph.increment_version(parameters)
        states = [self.state[p] for p in parameters]
        with torch.no_grad():
            if self._on_device:
                resident = Resident(
                    groups,
                    parameters,
                    states,
                    widens=self._widens,
                    is_elementwise=self._is_elementwise,
                )
                self._step_on_device(resident.groups, resident)
            else:
                self._step_all(groups, Staging(parameters, states, self._widens), is_whole)

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        """torch's usual entries, with ``format_version``, the ``rule``'s name and the ``shapes``.

        It holds only tensors and plain values, so it loads with ``weights_only=True``.
        """
        ours = {
            "format_version": checkpoints.FORMAT_VERSION,
            "rule": self._name,
            "shapes": [list(parameter.shape) for parameter in self._parameters()],
        }
        # As the first of the hooks, so that the user's see all of it.
        with self.register_state_dict_post_hook(lambda _, saved: saved | ours, prepend=True):
            result: dict[str, Any] = checkpoints.with_origin(super().state_dict(), ours)
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a `state_dict` of the same kind of rule. A refused one changes nothing."""
        if not isinstance(state_dict, Mapping):
            checkpoints.check_origin(state_dict, self._name)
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
            checkpoints.check_origin(saved, self._name)
        states = checkpoints.states_of(saved, self.param_groups)
        if is_distributed:
            checkpoints.check_keys(states, [self.state.get(p) for p in self._parameters()])
        self._check_with_rule(saved["param_groups"], states)
        return checkpoints.other_state(saved) | {
            parameter: {
                key: _copied(value, parameter, self._on_device) for key, value in state.items()
            }
            for parameter, state in zip(self._parameters(), states, strict=True)
            if state is not None
        }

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
            fault = self._find_fault([self._options.for_rule(group) for group in groups], outlines)
        except JuliaError as error:
            fault = f"the rule refuses its options ({error.message})"
        except ValueError as error:
            fault = f"the rule refuses its options ({error})"
        if fault is not None:
            raise checkpoints.unfit(fault)

    def __getstate__(self) -> dict[str, Any]:
        """As with torch's optimisers, a copy has none of the hooks that were registered."""
        mode = {"on_device": self._on_device, "in_backward": self._hooks is not None}
        return super().__getstate__() | {"rule": self._rule, **mode}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "rule" not in state:  # as when torch's load_state_dict calls it
            super().__setstate__(state)
            return
        state = dict(state)
        self._take_rule(state.pop("rule"), ())
        self._on_device, self._hooks = state.pop("on_device"), None
        in_backward = state.pop("in_backward")
        super().__setstate__(state)
        if in_backward:
            self._hook_parameters()


def _copied(value: Any, parameter: torch.Tensor, on_device: bool) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if on_device or shards.is_dtensor(value):
        value = shards.placed_like(value.detach(), parameter)
    reaches = on_device or _gate.shares_memory_of(parameter.device)
    return value.detach().to(parameter.device if reaches else "cpu", copy=True)


def _outline(value: Any) -> Any:
    return tuple(value.shape) if isinstance(value, torch.Tensor) else value
