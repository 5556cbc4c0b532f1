"""A torch optimiser whose update runs in Julia. Julia's side is `update_rule.jl`."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from pybridge import _runtime
from pybridge._calls import JuliaValue

_FORMAT_VERSION = 1


class JuliaOptimizer(torch.optim.Optimizer):
    """A ``torch.optim.Optimizer`` whose update rule is written in Julia.

    Args:
        params: Parameters or parameter groups, as for any torch optimiser.
        rule: An Optimisers.jl rule, or a function that updates one parameter in place:
            ``rule(x, dx; options...)`` or ``rule(x, dx, state; options...)``. `state` is a
            ``Dict{String,Any}`` of arrays and numbers that lasts from step to step.
        **options: Defaults for the groups. A function gets those that it declares as keywords.
            An Optimisers.jl rule has its own fields as options, with torch's names for ``eta``
            (``lr``), ``beta`` (``betas``), ``epsilon`` (``eps``) and ``lambda``
            (``weight_decay``).

    The state lives in torch tensors. Parameters that Julia cannot reach are copied to the host
    and back at each step, and their state stays on the host.
    """

    __module__ = "pybridge"

    def __init__(self, params: ParamsT, rule: Any, **options: Any) -> None:
        if isinstance(rule, torch.Tensor) or not (callable(rule) or isinstance(rule, JuliaValue)):
            raise TypeError(
                f"the rule must be a Julia value, not a {type(rule).__name__}. Make one with "
                'pybridge.seval, as in seval("using Optimisers; Adam()").'
            )
        self._name, own, self._configure = _runtime.request("update_rule", rule, tuple(options))
        super().__init__(params, own | options)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, after calling `closure` if it is given."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            for group in self.param_groups:
                update = self._configure(
                    {key: _plain(value) for key, value in group.items() if key != "params"}
                )
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(update, parameter, parameter.grad.to_dense())
        return loss

    def _update(self, update: Any, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        shared = _runtime.shares_memory_of(parameter.device)
        values = parameter if shared else parameter.cpu()
        state = self.state[parameter]
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and value.device != values.device:
                state[key] = value.to(values.device)
        # Autograd cannot see Julia's write, so a graph made before it would go unchallenged.
        torch.autograd.graph.increment_version(parameter)
        changed, removed = update(values, gradient.to(values.device), state)
        if not shared:
            parameter.copy_(values)
        for key in removed:
            del state[key]
        for key, value in changed:
            state[key] = value.clone() if isinstance(value, torch.Tensor) else value

    def state_dict(self) -> dict[str, Any]:
        """torch's usual entries, with ``format_version`` and the name of the ``rule``.

        It holds only tensors and plain values, so it loads with ``weights_only=True``.
        """
        return super().state_dict() | {"format_version": _FORMAT_VERSION, "rule": self._name}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a `state_dict` of the same kind of rule. A refused one changes nothing."""
        self._check_origin(state_dict)
        saved_ids = [index for group in state_dict["param_groups"] for index in group["params"]]
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        # torch would cast the state to the parameter's dtype and share the caller's tensors.
        state = copy.deepcopy(state_dict["state"])
        super().load_state_dict(state_dict | {"state": {}})
        for index, parameter in zip(saved_ids, parameters, strict=True):
            if index in state:
                self.state[parameter] = state[index]

    def _check_origin(self, state_dict: dict[str, Any]) -> None:
        version = state_dict.get("format_version")
        if version is None or not {"state", "param_groups", "rule"} <= state_dict.keys():
            raise ValueError(
                "this is not the state_dict of a JuliaOptimizer. Another optimiser's state "
                "cannot be continued: load only the model's weights."
            )
        if version != _FORMAT_VERSION:
            raise ValueError(
                f"this checkpoint has format version {version}, and this pybridge reads version "
                f"{_FORMAT_VERSION}. Upgrade pybridge-jl."
            )
        if state_dict["rule"] != self._name:
            raise ValueError(
                f"this checkpoint is of the rule {state_dict['rule']}, not {self._name}. "
                "Make the optimiser with the rule that wrote it."
            )

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a JuliaOptimizer cannot be pickled or copied. Save its state_dict().")


def _plain(option: Any) -> Any:
    """torch allows a learning rate to be a tensor."""
    return option.item() if isinstance(option, torch.Tensor) and option.ndim == 0 else option
