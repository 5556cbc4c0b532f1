"""The public ways to stop holding memory. They import torch only if the program has."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from pybridge._governor.readings import loaded_torch


def release(*objects: Any) -> None:
    """Empty tensors, modules and optimisers in one go, though other names still refer to them.

    Later use of them is an error. An optimiser takes its parameters with it. Memory that another
    alias still uses, such as a view or a Julia handle, stays valid until that alias goes too.
    Lists, tuples and dicts are searched; an Objective is closed; a Julia value gets ``release!``.
    """
    from pybridge._report.release import release as release_now

    release_now(objects)


def to_host(value: Any) -> Any:
    """A copy of `value` whose tensors are detached CPU copies, which pin no graph and no device.

    Lists, tuples, dicts and dataclasses are copied, to any depth. Other values pass as they are.
    """
    return map_tensors(value, lambda tensor: tensor.detach().to("cpu", copy=True))


def map_tensors(value: Any, f: Callable[[Any], Any]) -> Any:
    """A copy of `value` with `f` of each tensor."""
    torch = loaded_torch()
    copies: dict[int, Any] = {}

    def convert(x: Any) -> Any:
        if id(x) in copies:
            return copies[id(x)]
        if torch and isinstance(x, torch.Tensor):
            return copies.setdefault(id(x), f(x))
        if isinstance(x, tuple):
            items = [convert(item) for item in x]
            if all(new is old for new, old in zip(items, x, strict=True)):
                return x
            return type(x)(*items) if hasattr(x, "_fields") else type(x)(items)
        result: Any
        if isinstance(x, (list, dict)):
            result = copies[id(x)] = copy.copy(x)
            for key, item in x.items() if isinstance(x, dict) else enumerate(x):
                result[key] = convert(item)
            return result
        if dataclasses.is_dataclass(x) and not isinstance(x, type):
            result = copies[id(x)] = copy.copy(x)
            for field in dataclasses.fields(x):
                object.__setattr__(result, field.name, convert(getattr(x, field.name)))
            return result
        return x

    try:
        return convert(value)
    finally:
        copies.clear()  # `convert` refers to itself, so this would last until a collection
