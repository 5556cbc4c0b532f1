"""A torch optimiser whose update runs in Julia. Julia's side is `optimizer.jl`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from pybridge import _gate
from pybridge._calls import JuliaValue
from pybridge._errors import JuliaError
from pybridge._kernels import shards
from pybridge._optimizer import checkpoints
from pybridge._optimizer.in_backward import Hooks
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
            (``weight_decay``).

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
        traits, functions = _gate.request("update_rule", rule, tuple(options))
        self._name, own, self._widens, self._is_elementwise = traits
        self._step_all, self._step_on_device, self._find_fault = functions
        self._on_device, self._hooks = on_device, None
        super().__init__(params, own | options)
        if in_backward:
            self._hooks = Hooks(self._update_one)
            for number, group in enumerate(self.param_groups):
                self._hooks.add(number, group["params"])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._on_device |= any(map(shards.is_dtensor, param_group["params"]))
        if self._hooks:
            self._hooks.add(len(self.param_groups) - 1, param_group["params"])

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
        for group in self.param_groups:
            members = [p for p in group["params"] if p.grad is not None]
            groups.append((_options(group), len(members)))
            parameters += members
        self._update(groups, parameters, is_whole=True)
        for parameter in parameters if self._hooks else ():
            parameter.grad = None  # or the next backward pass would use it again
        return loss

    def _update_one(self, group: int, parameter: torch.Tensor) -> None:
        self._update([(_options(self.param_groups[group]), 1)], [parameter], is_whole=False)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _update(self, groups: list[Any], parameters: list[torch.Tensor], *, is_whole: bool) -> None:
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
        return super().state_dict() | {
            "format_version": checkpoints.FORMAT_VERSION,
            "rule": self._name,
            "shapes": [list(parameter.shape) for parameter in self._parameters()],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a `state_dict` of the same kind of rule. A refused one changes nothing."""
        is_distributed = checkpoints.is_distributed(state_dict)
        if not is_distributed:
            checkpoints.check_origin(state_dict, self._name)
        states = checkpoints.states_of(state_dict, self.param_groups)
        if is_distributed:
            checkpoints.check_keys(states, [self.state.get(p) for p in self._parameters()])
        self._check_with_rule(state_dict["param_groups"], states)
        # torch would cast the state to the parameter's dtype and share the caller's tensors.
        loaded = {
            parameter: {
                key: _copied(value, parameter, self._on_device) for key, value in state.items()
            }
            for parameter, state in zip(self._parameters(), states, strict=True)
            if state is not None
        }
        before = self.state, self.param_groups
        try:
            super().load_state_dict(state_dict | {"state": {}})
        except BaseException:
            self.state, self.param_groups = before
            raise
        self.state.update(loaded)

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
            fault = self._find_fault([_options(group) for group in groups], outlines)
        except JuliaError as error:
            fault = f"the rule refuses its options ({error.message})"
        if fault is not None:
            raise checkpoints.unfit(fault)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a JuliaOptimizer cannot be pickled or copied. Save its state_dict().")


def _options(group: dict[str, Any]) -> dict[str, Any]:
    """torch allows a learning rate to be a tensor."""
    return {
        key: value.item() if isinstance(value, torch.Tensor) and value.ndim == 0 else value
        for key, value in group.items()
        if key != "params"
    }


def _copied(value: Any, parameter: torch.Tensor, on_device: bool) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if on_device or shards.is_dtensor(value):
        value = shards.placed_like(value.detach(), parameter)
    reaches = on_device or _gate.shares_memory_of(parameter.device)
    return value.detach().to(parameter.device if reaches else "cpu", copy=True)


def _outline(value: Any) -> Any:
    return tuple(value.shape) if isinstance(value, torch.Tensor) else value
