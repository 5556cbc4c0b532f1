"""Checking all of a JuliaOptimizer's checkpoint, before any of it is loaded."""

import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from pybridge._optimizer.nesting import flattened, is_nested
from pybridge._optimizer.states import OURS, fault_in

FORMATS = (1, 2)

_STORABLE = (torch.Tensor, int, float, complex, str, type(None))


def format_of(states: Iterable[Any], has_switch: bool) -> int:
    """The oldest that holds these, so that older releases read all that they can."""
    own = (state for state in states if isinstance(state, dict))
    return 1 + (
        has_switch or any(is_nested(x) or any(str(k).startswith(OURS) for k in x) for x in own)
    )


def with_origin(saved: Any, original: Mapping[str, Any]) -> Any:
    """A hook that is written for torch's optimisers may give back only torch's two entries."""
    if not isinstance(saved, dict) or not {"state", "param_groups"} <= saved.keys():
        return saved
    ours = {"format_version", "rule", "identity", "dtypes", "numpy_options"}
    lost = (ours & original.keys()) - saved.keys()
    return saved | {key: original[key] for key in lost} if lost else saved


def is_distributed(saved: Any) -> bool:
    """torch.distributed.checkpoint keeps only these two entries, and names the parameters."""
    try:
        names = [name for group in saved["param_groups"] for name in group["params"]]
        is_bare = saved.keys() == {"state", "param_groups"}
        return is_bare and bool(names) and all(isinstance(name, str) for name in names)
    except (TypeError, KeyError, AttributeError):
        return False


def check_keys(saved: list[Any], ours: list[Any]) -> None:
    """With no rule's name to go by: `set_state_dict` has first made state of the right form."""
    for index, pair in enumerate(zip(saved, ours, strict=True)):
        theirs, own = ({key for key in x or () if not key.startswith(OURS)} for x in pair)
        if theirs and own and not (theirs <= own or own <= theirs):
            raise unfit(f"parameter {index} has the state {sorted(theirs)}, not {sorted(own)}")


def check_origin(saved: Any, rule: str, identity: str) -> None:
    required = {"format_version", "state", "param_groups", "rule"}
    if not isinstance(saved, Mapping) or not required <= saved.keys():
        raise ValueError(
            "this is not the state_dict of a JuliaOptimizer, or of torch's SGD, Adam or AdamW. "
            "Another optimiser's state cannot be continued: load only the model's weights."
        )
    if saved["format_version"] not in FORMATS:
        raise ValueError(
            f"this checkpoint has format version {saved['format_version']}, and this pybridge "
            f"reads up to version {FORMATS[-1]}. Upgrade pybridge-jl."
        )
    if saved["rule"] != rule:
        raise ValueError(
            f"this checkpoint is of the rule {saved['rule']}, not {rule}. "
            "Make the optimiser with the rule that wrote it."
        )
    if saved.get("identity", identity) != identity:
        raise ValueError(
            f"this checkpoint is of the rule {saved['identity']}, not {identity}. Make the "
            "optimiser with the rule that wrote it. If you have only renamed or edited that rule, "
            "delete the checkpoint's entry 'identity'."
        )


def unfit(fault: str) -> ValueError:
    return ValueError(
        f"this checkpoint is damaged, or is of another model: {fault}. Nothing was loaded. "
        "Load another, or load only the model's weights."
    )


def states_of(
    saved: Mapping[str, Any], groups: list[dict[str, Any]]
) -> tuple[list[Any], dict[str, Any]]:
    """The saved state of each parameter in `groups`, or None; and the state's other entries."""
    ids = _saved_ids(saved["param_groups"], groups)
    state = saved["state"]
    if not isinstance(state, Mapping):
        raise unfit(f"its state is a {type(state).__name__}, not a dict")
    state, others = _split(state, ids)
    if strays := state.keys() - set(ids):
        raise unfit(f"it has state for {strays.pop()!r}, which is in no parameter group")
    for index, entries in state.items():
        if not (
            isinstance(entries, Mapping)
            and all(isinstance(key, str) for key in entries)
            and all(isinstance(value, _STORABLE) for value in flattened(entries).values())
        ):
            raise unfit(f"the state of parameter {index} is not a dict of tensors and plain values")
    states = [state.get(index) for index in ids]
    dtypes = saved_dtypes(saved, len(ids))
    for index, entries, known in zip(ids, states, dtypes, strict=True):
        if others and known and entries is None:
            raise unfit(f"the state of parameter {index} is gone, or is under another key")
        if entries and (lost := {k for k in known if str(k).startswith(OURS)} - entries.keys()):
            raise unfit(f"the state of parameter {index} has lost its entry {min(lost)!r}")
    parameters = [parameter for group in groups for parameter in group["params"]]
    shapes = saved.get("shapes")  # which is optional
    if isinstance(shapes, list):
        for index, shape, entries, parameter in zip(ids, shapes, states, parameters, strict=False):
            now = list(parameter.shape)
            values = flattened(entries or {}).values()
            held = [list(v.shape) for v in values if isinstance(v, torch.Tensor)]
            if held and shape != now and now not in held:  # or it was resized on purpose
                raise unfit(f"parameter {index} had the shape {shape}, and now has {now}")
    for index, entries, parameter in zip(ids, states, parameters, strict=True):
        if fault := fault_in(entries or {}, parameter):
            raise unfit(f"for parameter {index}, {fault}")
    return states, others


def _split(state: Mapping[Any, Any], ids: list[Any]) -> tuple[dict[Any, Any], dict[str, Any]]:
    """The parameters' entries, and what a hook or a subclass keeps under a name of its own."""
    # JSON, and a file that was flattened, have each number as a string.
    by_text, has_names = {str(i): i for i in ids}, any(isinstance(i, str) for i in ids)
    own: dict[Any, Any] = {}
    others = {}
    for key, value in state.items():
        if isinstance(key, str) and not has_names and not re.match(r"\d+\b", key):
            others[key] = value
        elif own.setdefault(by_text.get(str(key), key), value) is not value:
            raise unfit(f"it has two states for parameter {key}")
    return own, others


def dtypes_of(state: Mapping[str, Any]) -> dict[str, str]:
    return {key: str(v.dtype) for key, v in state.items() if isinstance(v, torch.Tensor)}


def saved_dtypes(saved: Mapping[str, Any], count: int) -> list[Mapping[str, str]]:
    """The optional entry, unless a hook has changed the parameters and left it as it was."""
    dtypes = saved.get("dtypes")
    if not isinstance(dtypes, list) or len(dtypes) != count:
        return [{}] * count
    return [entry if isinstance(entry, Mapping) else {} for entry in dtypes]


def _saved_ids(saved: Any, groups: list[dict[str, Any]]) -> list[Any]:
    if not isinstance(saved, (list, tuple)) or not all(
        isinstance(group, dict) and isinstance(group.get("params"), (list, tuple))
        for group in saved
    ):
        raise unfit("its param_groups are not a list of groups")
    if len(saved) != len(groups):
        raise unfit(f"the number of parameter groups is {len(saved)}, not {len(groups)}")
    for theirs, ours in zip(saved, groups, strict=True):
        if len(theirs["params"]) != len(ours["params"]):
            raise unfit(
                f"a group has {len(theirs['params'])} parameters, not {len(ours['params'])}"
            )
        if "lr" in ours and not isinstance(
            theirs.get("lr", 0), (numbers.Real, torch.Tensor, type(ours["lr"]))
        ):
            raise unfit(f"a group's lr is {theirs['lr']!r}")
    ids = [index for group in saved for index in group["params"]]
    if not all(isinstance(index, (int, str)) for index in ids):
        raise unfit("its groups do not list their parameters by number")
    return ids
