"""What a loss may return beside its value."""

from collections.abc import Mapping
from typing import Any

import torch

from pybridge._memory.trees import map_tensors


def split(result: Any) -> tuple[Any, Any]:
    """The loss, and its metrics or None. They hold no graph and no device."""
    if not (isinstance(result, tuple) and len(result) == 2):
        return result, None
    return result[0], map_tensors(result[1], _plain)


def _plain(tensor: torch.Tensor) -> Any:
    return tensor.item() if tensor.ndim == 0 else tensor.detach().to("cpu", copy=True)


def blend(mean: Any, new: Any, share: float, seen: dict[int, Any]) -> Any:
    """`new`, with each number replaced by its running mean, of which it makes up `share`."""
    if isinstance(mean, (int, float, complex)) and isinstance(new, (int, float, complex)):
        return mean if mean == new else mean * (1 - share) + new * share
    if id(new) in seen:
        return seen[id(new)][1]
    seen[id(new)] = new, new
    if isinstance(mean, Mapping) and isinstance(new, dict):
        for key in new.keys() & mean.keys():
            new[key] = blend(mean[key], new[key], share, seen)
    elif isinstance(new, (tuple, list)) and type(mean) is type(new) and len(mean) == len(new):
        items = [blend(old, item, share, seen) for old, item in zip(mean, new, strict=True)]
        seen[id(new)] = new, type(new)(*items) if hasattr(new, "_fields") else type(new)(items)
    return seen[id(new)][1]
