"""Walking containers, each once however often it is shared. This does not import torch."""

import collections
import contextlib
import copy
import dataclasses
import itertools
import sys
import types
from collections.abc import Callable, Container
from typing import Any

CONTAINERS = (list, tuple, set, frozenset, dict, collections.deque)
# Packages whose objects hold no results, and lead to the whole program.
_PLUMBING = sys.stdlib_module_names - {"argparse", "collections", "types", "__main__"} | {
    "IPython",
    "ipykernel",
}


def attributes(value: Any) -> dict[str, Any] | None:
    """Those of an object that a program or a library made to hold its data, or else None."""
    kind = type(value)
    package = str(kind.__module__).partition(".")[0]
    if package in _PLUMBING or issubclass(kind, (type, types.ModuleType)):
        return None
    found = dict(vars(value)) if kind.__dictoffset__ else None
    for cls in kind.__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # not set
                    found = (found or {}) | {name: slot.__get__(value)}
    return found


def items_in(container: Any) -> list[Any]:
    if not isinstance(container, dict):
        return list(container)
    return [] if "__builtins__" in container else list(container.values())  # not a namespace's


def leaves(root: Any, most: int | None = None) -> list[Any]:
    """What is in the tuples, lists and dicts of `root`, and is none of those itself.

    Of each container inside `root`, only the first `most` items count.
    """
    found, seen = [], set()
    for value in (pending := [root]):
        if not isinstance(value, (tuple, list, dict)):
            found.append(value)
        elif id(value) not in seen:
            seen.add(id(value))
            items = value.values() if isinstance(value, dict) else value
            pending += items if value is root else itertools.islice(items, most)
    return found


def to_host(value: Any) -> Any:
    """A copy of `value` whose tensors are detached and on the CPU, and so hold no graph.

    Lists, tuples, dicts and dataclasses are copied, to any depth, and so is any other object with a
    tensor in it, such as a transformer's cache. Modules, optimisers, data sets and all other values
    pass as they are.
    """
    return map_all_tensors(value, lambda t: t.detach().to("cpu", copy=True))


def detached(value: Any) -> Any:
    """As `to_host`, but the tensors stay where they are, on the same memory."""
    return map_all_tensors(value, lambda tensor: tensor.detach())


def map_all_tensors(value: Any, f: Callable[[Any], Any]) -> Any:
    """`map_tensors`, also inside the objects that have any."""
    return map_tensors(value, f, _with_tensors(value))


def _with_tensors(root: Any) -> set[int]:
    """The ids of the objects in `root` from which a tensor can be reached."""
    torch = sys.modules.get("torch")
    if torch is None:
        return set()
    data = torch.utils.data
    owners = (torch.nn.Module, torch.optim.Optimizer, data.Dataset, data.DataLoader)
    parents: dict[int, list[int]] = {id(root): []}
    pending, reached = [root], []
    while pending:
        value = pending.pop()
        if isinstance(value, torch.Tensor):
            reached.append(id(value))
        elif not isinstance(value, owners) and not type(value).__module__.startswith("pybridge"):
            is_container = isinstance(value, CONTAINERS)
            for item in items_in(value if is_container else attributes(value) or {}):
                pending += [] if id(item) in parents else [item]
                parents.setdefault(id(item), []).append(id(value))
    found: set[int] = set()
    while reached:
        found.add(key := reached.pop())
        reached += parents.pop(key, ())
    return found


def map_tensors(value: Any, f: Callable[[Any], Any], objects: Container[int] = ()) -> Any:
    """A copy of `value` with `f` of each tensor. The `objects` with these ids are copied too."""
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
        if isinstance(x, (list, dict, collections.deque)):
            result = copies[id(x)] = copy.copy(x)
            for key, item in x.items() if isinstance(x, dict) else enumerate(x):
                result[key] = convert(item)
            return result
        if dataclasses.is_dataclass(x) and not isinstance(x, type):
            result = copies[id(x)] = copy.copy(x)
            for field in dataclasses.fields(x):
                object.__setattr__(result, field.name, convert(getattr(x, field.name)))
            return result
        if id(x) not in objects:
            return x
        if isinstance(x, (set, frozenset)):
            return copies.setdefault(id(x), type(x)(map(convert, x)))
        result = copies[id(x)] = copy.copy(x)
        for name, item in (attributes(x) or {}).items() if result is not x else ():
            object.__setattr__(result, name, convert(item))
        return result

    try:
        return convert(value)
    finally:
        # It refers to itself, and would hold `f` and `copies` until a collection.
        convert = None  # type: ignore[assignment]
