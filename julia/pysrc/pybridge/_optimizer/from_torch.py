"""Going on from a checkpoint of torch's SGD, Adam or AdamW."""

import collections
import copy
from collections.abc import Mapping
from typing import Any

import torch

from pybridge._errors import JuliaError
from pybridge._hosts.signals import Postponed
from pybridge._optimizer.checkpoints import unfit
from pybridge._optimizer.nesting import State
from pybridge._optimizer.stepper import Arguments, Step, Stepper

Group = dict[str, Any]

_ARRAYS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
_KERNEL_FLAGS = ("foreach", "fused", "capturable", "differentiable")
# What the user of torch never had to choose. A function that lacks the keyword has its own.
_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8, "decoupled_weight_decay": True}


def is_torchs(saved: Any) -> bool:
    try:
        return (
            not {"format_version", "rule"} & saved.keys()
            and bool(saved["param_groups"])
            and all("amsgrad" in g or "dampening" in g for g in saved["param_groups"])
            and all(state.keys() <= {"step", *_ARRAYS} for state in saved["state"].values())
        )
    except (TypeError, KeyError, AttributeError):
        return False


def translated(
    stepper: Stepper, groups: list[Group], states: list[Any], parameters: list[torch.Tensor]
) -> tuple[list[Group], list[Any]]:
    """The groups, and the state of each parameter or None, as the rule would have saved them."""
    is_function = stepper.name == "function"
    for group in groups if not is_function else ():
        _check_twin(stepper, group)
    owners = [group for group in groups for _ in group["params"]]
    found: list[Any] = []
    for index, (state, group, weights) in enumerate(zip(states, owners, parameters, strict=True)):
        state = {key: value for key, value in (state or {}).items() if value is not None}
        if state:
            _check_state(index, state, group, weights)
            state |= {"step": int(state["step"])} if "step" in state else {}
            state = state if is_function else _for_twin(stepper.name, state, group, weights)
        found.append(state or None)
    return [_options(stepper, group) for group in groups], found


def _check_state(index: int, state: State, group: Group, weights: torch.Tensor) -> None:
    needed = {"step", "exp_avg", "exp_avg_sq"} if "amsgrad" in group else {"momentum_buffer"}
    if missing := needed - state.keys():
        raise unfit(f"the state of parameter {index} has no entry {min(missing)!r}")
    for key in state.keys() & _ARRAYS:
        if getattr(state[key], "shape", None) != weights.shape:
            raise unfit(f"{key!r} of parameter {index} has not its shape, {list(weights.shape)}")


def _options(stepper: Stepper, group: Group) -> Group:
    def is_kept(name: str, value: Any) -> bool:
        if name in _KERNEL_FLAGS or stepper.options.takes(name):
            return name not in _KERNEL_FLAGS
        is_implied = name == "nesterov" and stepper.name != "function"
        value = tuple(value) if isinstance(value, list) else value
        return not (is_implied or (name in _DEFAULTS and value == _DEFAULTS[name]))

    return {name: value for name, value in group.items() if is_kept(name, value)}


def _members(rule: str) -> list[str]:
    return rule.removeprefix("OptimiserChain(").removesuffix(")").split(", ")


def _twins(group: Mapping[str, Any]) -> list[list[str]]:
    """The Optimisers.jl rules, each as a chain, that have the formula of torch's `group`."""
    decay = [["WeightDecay"]] if group.get("weight_decay") else [[], ["WeightDecay"]]
    if group.get("amsgrad") or (group.get("momentum") and group.get("dampening")):
        return []
    if "amsgrad" not in group:
        last = ["Nesterov" if group.get("nesterov") else "Momentum"]
        last = last if group.get("momentum") else ["Descent", "Momentum", "Nesterov"]
        return [[*first, name] for first in decay for name in last]
    adams, is_decoupled = [[*first, "Adam"] for first in decay], group.get("decoupled_weight_decay")
    if is_decoupled is None or not group.get("weight_decay"):  # An older torch does not say.
        return [*adams, ["AdamW"]]
    return [["AdamW"]] if is_decoupled else adams


def _check_twin(stepper: Stepper, group: Group) -> None:
    *before, last = _members(stepper.name)
    rule, twins = [*(x for x in before if x not in ("ClipGrad", "ClipNorm")), last], _twins(group)
    is_uncoupled = group.get("weight_decay") and not stepper.options.own.get("couple", True)
    if rule in twins and not is_uncoupled:
        return
    cure = "Write the rule as a function that uses torch's keys"
    if twins:
        chain = ", ".join("AdamW(couple = true)" if x == "AdamW" else f"{x}()" for x in twins[0])
        cure = "Make the optimiser with " + (f"OptimiserChain({chain})" if twins[0][1:] else chain)
    raise ValueError(
        "this checkpoint is of one of torch's optimisers, whose formula with these options is not "
        f"that of this {stepper.name}. Nothing was loaded. {cure}, or load only the model's "
        "weights."
    )


def _for_twin(rule: str, state: State, group: Group, weights: torch.Tensor) -> State:
    members = _members(rule)
    if "step" in state:
        precision = torch.promote_types(weights.dtype, torch.float32).to_real()
        powers = [float(beta) ** (state["step"] + 1) for beta in group["betas"]]
        first, second = torch.tensor(powers, dtype=precision, device="cpu").tolist()
        own = {"1": state["exp_avg"], "2": state["exp_avg_sq"], "3.1": first, "3.2": second}
    elif members[-1] == "Descent":
        return {}
    else:  # Optimisers.jl's velocity has the rate in it.
        rate = float(group["lr"]) * (-1 if members[-1] == "Nesterov" else 1)
        buffer = state["momentum_buffer"]
        own = {"": buffer.to(torch.promote_types(buffer.dtype, torch.float32)) * rate}
    if members == [rule]:
        return {key or "state": value for key, value in own.items()}
    stateless: State = {str(i): None for i in range(1, len(members))}
    return stateless | {f"{len(members)}.{k}".removesuffix("."): v for k, v in own.items()}


@torch.no_grad()
def check_read(stepper: Stepper, signals: Postponed) -> None:
    """Raise if a function would start anew beside torch's arrays.

    It is tried on a copy of the smallest parameter of each rank, with a string in an array's place.
    Any use of that throws.
    """
    states = stepper.optimizer.state
    for number, group in enumerate(stepper.optimizer.param_groups):
        loaded = [p for p in group["params"] if p.numel() and states.get(p, {}).keys() & _ARRAYS]
        for p in {p.ndim: p for p in sorted(loaded, key=lambda p: -p.numel())}.values():
            for key in sorted(states[p].keys() & _ARRAYS):
                trial = Step(stepper, signals, in_backward=True)
                trial.state = collections.defaultdict(dict)
                state = copy.deepcopy(states[p] | {key: "unread"})
                gradient = torch.ones_like(p) if p.grad is None else p.grad.clone()
                try:
                    trial.run(Arguments([number], [p], [p.detach().clone()], [gradient], [state]))
                except JuliaError:
                    continue
                raise RuntimeError(
                    f'the rule does not read state["{key}"] of the checkpoint from torch, so it '
                    "would start anew. Nothing has changed. Give the rule torch's keys, "
                    f"{', '.join(k for k in states[p] if k in (*_ARRAYS, 'step'))}; or rename them "
                    "in optimizer.state; or start anew with optimizer.state.clear()."
                )
