"""A checkpoint as this optimiser's own state: checked, copied, and in its bits and its place."""

from typing import Any

import torch

from pybridge import _gate
from pybridge._errors import JuliaError
from pybridge._kernels import shards
from pybridge._optimizer import checkpoints, from_torch, numpy_options
from pybridge._optimizer.modes import MODE
from pybridge._optimizer.nesting import JOINT, State, flattened
from pybridge._optimizer.states import HALF, OURS, SHARED, STEPS, OpenState, shape_of, with_tensors
from pybridge._optimizer.stepper import Stepper


def checked(optimizer: Any, saved: Any) -> tuple[list[dict[str, Any]], dict[Any, Any]]:
    """The groups and the `state`. The optimiser is left as it is."""
    stepper, parameters = optimizer._stepper, optimizer._parameters()
    is_torchs = from_torch.is_torchs(saved)
    is_distributed = not is_torchs and checkpoints.is_distributed(saved)
    if not (is_torchs or is_distributed):
        checkpoints.check_origin(saved, stepper.name, stepper.identity)
    states, loaded = checkpoints.states_of(saved, optimizer.param_groups)
    groups = numpy_options.restored(saved["param_groups"], saved)
    dtypes = checkpoints.saved_dtypes(saved, len(states))
    if is_torchs:
        groups, states = from_torch.translated(stepper, groups, states, parameters)
    if is_distributed:
        own = [optimizer.state.get(p, {}) for p in parameters]
        checkpoints.check_keys(states, own)
        dtypes = list(map(checkpoints.dtypes_of, own))
    if saved.get("format_version") == 2:
        _check_options(optimizer, groups, states)
    _check_with_rule(stepper, groups, states, parameters)
    return groups, loaded | {
        parameter: _copied(stepper, state, parameter, chosen)
        for parameter, state, chosen in zip(parameters, states, dtypes, strict=True)
        if state is not None
    }


def _check_options(optimizer: Any, groups: list[Any], states: list[Any]) -> None:
    if not optimizer._switch and not all(group.get(MODE, True) for group in groups):
        option = "switch"
    elif optimizer._stepper.role != "together" and any(SHARED in (x or ()) for x in states):
        option = "together"
    else:
        return
    raise ValueError(
        f"this checkpoint needs the option `{option}`, with which it was saved. Nothing was "
        "loaded. Make the optimiser as the one that wrote it."
    )


def _check_with_rule(
    stepper: Stepper, groups: list[Any], states: list[Any], parameters: list[torch.Tensor]
) -> None:
    outlines = [
        (_outlines(state or {}), parameter.is_complex(), tuple(parameter.shape))
        for parameter, state in zip(parameters, states, strict=True)
    ]
    try:
        fault = stepper.find_fault(list(map(stepper.options.for_rule, groups)), outlines)
    except JuliaError as error:
        fault = f"the rule refuses its options ({error.message})"
    except ValueError as error:
        fault = f"the rule refuses its options ({error})"
    if fault is not None:
        raise checkpoints.unfit(fault)


def _outlines(state: State) -> State:
    return {
        key: tuple(shape_of(key, value, state)) if isinstance(value, torch.Tensor) else value
        for key, value in flattened(state).items()
        if JOINT not in key and not key.startswith(OURS)
    }


@torch.no_grad()
def _copied(stepper: Stepper, state: State, parameter: torch.Tensor, chosen: Any) -> State:
    """`chosen` has the types that the rule gave its entries, where those are known."""
    on_device = stepper.optimizer._on_device
    reaches = on_device or _gate.shares_memory_of(parameter.device)
    device = parameter.device if reaches else torch.device("cpu")

    def copy(key: str, value: torch.Tensor) -> torch.Tensor:
        if (on_device or shards.is_dtensor(value)) and not key.startswith(OURS):
            value = shards.placed_like(value.detach(), parameter)
        # Half-precision state that the rule did not ask for is from a run that did not widen.
        widens = stepper.widens and parameter.dtype in HALF and value.dtype in HALF
        is_chosen = JOINT in key or chosen.get(key) == str(value.dtype)
        dtype = torch.float32 if widens and not is_chosen else value.dtype
        return value.detach().to(device, dtype, copy=True)

    state = with_tensors(state, copy)
    if not any(stepper.bits):
        state.pop(STEPS, None)
    opened = OpenState(state, parameter, device, stepper.bits, is_step=False)
    opened.settle()
    opened.close()
    return state
