"""Walking containers, each once however often it is shared. This does not import torch."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any


def leaves(root: Any) -> Iterator[Any]:
    """What is in the tuples, lists and dicts of `root`, and is none of those itself."""
    pending, seen = [root], set()
    while pending:
        value = pending.pop()
        if not isinstance(value, (tuple, list, dict)):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            pending.extend(value.values() if isinstance(value, dict) else value)


def to_host(value: Any) -> Any:
    """A copy of `value` whose tensors are detached CPU copies, which pin no graph and no device.

    Lists, tuples, dicts and dataclasses are copied, to any depth. Other values pass as they are.
    """
    return map_tensors(value, lambda tensor: tensor.detach().to("cpu", copy=True))


def map_tensors(value: Any, f: Callable[[Any], Any]) -> Any:
    """A copy of `value` with `f` of each tensor."""
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", ())
    copies: dict[int, Any] = {}

    def convert(x: Any) -> Any:
        if id(x) in copies:
            return copies[id(x)]
        if isinstance(x, tensor_class):
            return copies.setdefault(id(x), f(x))
        if isinstance(x, tuple):
            items = [convert(item) for item in x]
            if all(new is old for new, old in zip(items, x, strict=True)):
                return copies.setdefault(id(x), x)
            rebuilt = type(x)(*items) if hasattr(x, "_fields") else type(x)(items)
            return copies.setdefault(id(x), rebuilt)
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
