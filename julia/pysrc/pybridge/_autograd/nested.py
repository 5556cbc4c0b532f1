"""Tensors in tuples, lists and dicts, as a flat list and an outline to put them back in."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from pybridge._memory.trees import map_tensors

MAX_NESTING = 100  # as for anything that crosses to Julia


@dataclasses.dataclass(frozen=True)
class TensorIndex:
    """Where a tensor was."""

    index: int


def map_leaves(f: Callable[[Any], Any], root: Any, *, prune: bool = False) -> Any:
    """New plain containers, with `f` of what is in them. With `prune`, one of only None is None."""
    return _Mapping(f, prune, {}).of(root, 0)


class _Mapping(NamedTuple):
    f: Callable[[Any], Any]
    prune: bool
    done: dict[int, Any]  # so that a container that is shared is walked once

    def of(self, x: Any, depth: int) -> Any:
        if not isinstance(x, (tuple, list, dict)):
            return self.f(x)
        if id(x) in self.done:
            return self.done[id(x)]
        if depth > MAX_NESTING:
            raise ValueError(
                f"a container is nested more than {MAX_NESTING} deep, or contains itself. "
                "Flatten it before passing it."
            )
        items = [self.of(item, depth + 1) for item in (x.values() if isinstance(x, dict) else x)]
        is_void = self.prune and all(item is None for item in items)
        return self.done.setdefault(id(x), None if is_void else _like(x, items))


def _like(container: Any, items: list[Any]) -> Any:
    if isinstance(container, dict):
        return dict(zip(container, items, strict=True))
    if isinstance(container, list):
        return items
    return container._make(items) if hasattr(container, "_make") else tuple(items)


def take_tensors(root: Any) -> tuple[Any, list[torch.Tensor]]:
    """`root` with a `TensorIndex` for each tensor, and the tensors."""
    tensors: list[torch.Tensor] = []

    def take(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
            return TensorIndex(len(tensors) - 1)
        if dataclasses.is_dataclass(leaf) and torch.is_grad_enabled():
            return map_tensors(leaf, lambda tensor: _constant(tensor, leaf))
        return leaf

    return map_leaves(take, root), tensors


def _constant(tensor: torch.Tensor, holder: Any) -> torch.Tensor:
    if tensor.requires_grad:
        raise TypeError(
            f"a tensor inside a {type(holder).__name__} would get no gradient. "
            "Pass it in a tuple, a list or a dict, or as an argument of its own."
        )
    return tensor


def put_tensors(outline: Any, tensors: Any) -> Any:
    return map_leaves(lambda x: tensors[x.index] if isinstance(x, TensorIndex) else x, outline)


def fill(outline: Any, values: Any) -> Any:
    """An outline from Julia, which has positions and None, with the values at those positions."""
    return map_leaves(lambda i: None if i is None else values[i], outline)
