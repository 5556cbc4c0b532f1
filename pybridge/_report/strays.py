"""Working back from the tensors that no familiar name reaches.

Walking every module forwards takes seconds, so that walk is confined to what leads to a stray.
"""

import collections
import gc
import sys
import types
from collections.abc import Callable
from typing import Any

_MOST_LEVELS = 16
_FEW = 64  # `gc.get_referrers` takes time in proportion to its arguments


def _referrers(objects: list[Any]) -> list[Any]:
    if len(objects) <= _FEW:
        return gc.get_referrers(*objects)
    wanted = set(map(id, objects))
    return [x for x in gc.get_objects() if not wanted.isdisjoint(map(id, gc.get_referents(x)))]


def ancestry(tensor_class: type, is_known: Callable[[Any], bool]) -> dict[int, Any]:
    """By id, the unknown tensors and the unknown objects that lead to them."""
    frontier = [
        x for x in gc.get_objects() if issubclass(type(x), tensor_class) and not is_known(x)
    ]
    found: dict[int, Any] = {}
    for _ in range(_MOST_LEVELS):
        if not frontier:
            return found
        found.update(zip(map(id, frontier), frontier, strict=True))
        frontier = _new_parents(frontier, found, is_known)
    del frontier
    found.clear()
    return {id(x): x for x in gc.get_objects() if not is_known(x)}


def _new_parents(
    children: list[Any], found: dict[int, Any], is_known: Callable[[Any], bool]
) -> list[Any]:
    ours = (id(children), id(found))
    return [
        x
        for x in _referrers(children)
        if id(x) not in ours
        and id(x) not in found
        and not is_known(x)
        and not issubclass(type(x), (type, types.ModuleType))
    ]


def held_from_outside(objects: dict[int, Any]) -> list[Any]:
    """Those with more references than the others account for, as the collector reckons it."""
    internal: collections.Counter[int] = collections.Counter()
    for key in objects:
        internal.update(map(id, gc.get_referents(objects[key])))
    ours = 2  # the dict's reference, and the argument's
    return [objects[key] for key in objects if sys.getrefcount(objects[key]) - ours > internal[key]]
