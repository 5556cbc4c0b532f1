"""Working back from the tensors that no familiar name reaches.

Walking every module forwards takes seconds, so that walk is confined to what leads to a stray.
"""

import collections
import gc
import itertools
import sys
import types
from collections.abc import Callable
from typing import Any

from pybridge._report.edges import array_class, last_base

_MOST_LEVELS = 16
_FEW = 64  # `gc.get_referrers` takes time in proportion to its arguments


def _referrers(objects: list[Any]) -> list[Any]:
    if len(objects) <= _FEW:
        return gc.get_referrers(*objects)
    wanted = set(map(id, objects))
    return [x for x in gc.get_objects() if not wanted.isdisjoint(map(id, gc.get_referents(x)))]


def _untracked_holders(tensors: dict[int, Any], variables: list[Any]) -> list[Any]:
    """NumPy's views of `tensors`, and the dicts and tuples of them: the collector lists neither."""
    array = array_class()
    levels: list[list[Any]] = []
    level = [*variables, *gc.get_referents(*gc.get_objects())]
    while level and len(levels) < _MOST_LEVELS:
        level = list(itertools.filterfalse(gc.is_tracked, level))
        kinds = {x for x in set(map(type, level)) if x in (dict, tuple) or issubclass(x, array)}
        level = list(itertools.compress(level, map(kinds.__contains__, map(type, level))))
        levels.append(list(dict(zip(map(id, level), level, strict=True)).values()))
        level = gc.get_referents(*levels[-1])
    found = {
        id(x): x
        for x in itertools.chain(*levels)
        if issubclass(type(x), array) and id(last_base(x)) in tensors
    }
    for x in itertools.chain(*reversed(levels)) if found else ():
        if not found.keys().isdisjoint(map(id, gc.get_referents(x))):
            found[id(x)] = x
    return list(found.values())


def ancestry(
    has_memory: Callable[[Any], bool],
    classes: tuple[type, ...],
    is_known: Callable[[Any], bool],
    variables: list[Any],
) -> dict[int, Any]:
    """By id, the unknown instances of `classes` that have memory, and what leads to them.

    `variables` are those of running functions, which the collector does not list either.
    """
    found = {
        id(x): x
        for x in gc.get_objects()
        if issubclass(type(x), classes) and not is_known(x) and has_memory(x)
    }
    frontier = [*found.values(), *(_untracked_holders(found, variables) if found else ())]
    for _ in range(_MOST_LEVELS):
        if not frontier:
            return found
        found.update(zip(map(id, frontier), frontier, strict=True))
        frontier = _new_parents(frontier, found, is_known)
    del frontier
    # Not one list of both: it would be among the objects, and that cycle would pin them all.
    everything = itertools.chain(gc.get_objects(), list(found.values()))
    found.clear()
    return {id(x): x for x in everything if not is_known(x)}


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


def references_from_outside(objects: dict[int, Any]) -> dict[int, int]:
    """By id, how many more references each has than the others account for, where it has any."""
    internal: collections.Counter[int] = collections.Counter()
    array = array_class()
    for key in objects:
        internal.update(map(id, gc.get_referents(objects[key])))
        if issubclass(type(objects[key]), array):
            internal[id(last_base(objects[key]))] += 1
    ours = 2  # the dict's reference, and the argument's
    counts = {key: sys.getrefcount(objects[key]) - ours - internal[key] for key in objects}
    return {key: count for key, count in counts.items() if count > 0}
