"""Working back from memory to the holders that no familiar name reaches.

Walking every module forwards takes seconds, so that walk is confined to what leads to memory.
"""

import collections
import gc
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pybridge._report.edges import array_class, last_base, whole_array

_MOST_LEVELS = 16
_AT_ONCE = 256  # objects whose referents are searched in one call
_LEAST_ARRAY = 2**16  # bytes; libraries keep many smaller arrays, which no tensor shares


def _by_id(objects: Iterable[Any]) -> dict[int, Any]:
    return {id(x): x for x in objects}


def _referrers(wanted: Iterable[int], heap: list[Any]) -> Iterator[Any]:
    misses = set(wanted).isdisjoint
    for start in range(0, len(heap), _AT_ONCE):
        some = heap[start : start + _AT_ONCE]
        if not misses(map(id, gc.get_referents(*some))):
            yield from (x for x in some if not misses(map(id, gc.get_referents(x))))


def _may_share_a_tensor(array: Any, tensor_class: type) -> bool:
    is_large = array_class().nbytes.__get__(whole_array(array)) >= _LEAST_ARRAY
    return is_large or issubclass(type(last_base(array)), tensor_class)


def untracked_holders(
    heap: list[Any], variables: list[Any], known: set[int], tensor_class: type
) -> list[Any]:
    """NumPy's arrays, and the dicts and tuples of them: the collector lists neither.

    `variables` are those of running functions, and `known` has the ids of other arrays to follow.
    """
    array = array_class()
    levels: list[list[Any]] = []
    level = [*variables, *gc.get_referents(*heap)]
    while level and len(levels) < _MOST_LEVELS:
        level = list(itertools.filterfalse(gc.is_tracked, level))
        kinds = {x for x in set(map(type, level)) if x in (dict, tuple) or issubclass(x, array)}
        level = list(itertools.compress(level, map(kinds.__contains__, map(type, level))))
        levels.append(list(dict(zip(map(id, level), level, strict=True)).values()))
        level = gc.get_referents(*levels[-1])
    found = _by_id(
        x
        for x in itertools.chain(*levels)
        if id(x) in known or (issubclass(type(x), array) and _may_share_a_tensor(x, tensor_class))
    )
    for level in reversed(levels) if found else ():
        found.update(_by_id(_referrers(found, level)))
    return list(found.values())


def ancestry(
    heap: list[Any], holders: list[Any], is_known: Callable[[Any], bool]
) -> dict[int, Any]:
    """By id, the unknown objects among `holders`, and those in `heap` that lead to any of them."""
    # The walk has gone through these without stopping: a `__dict__`, a closure, a module's tables.
    known = [x for x in holders if is_known(x)]
    inner = [x for x in gc.get_referents(*known) if type(x) in (dict, tuple) and not is_known(x)]
    inner += [x for x in gc.get_referents(*inner) if issubclass(type(x), dict)]
    passed = set(map(id, inner))

    def is_new(x: Any) -> bool:
        is_root = issubclass(type(x), (type, types.ModuleType))
        return not (is_known(x) or is_root or id(x) in passed)

    heap = list(itertools.filterfalse(is_known, heap))
    found = _by_id(filter(is_new, holders))
    level = list(map(id, holders))
    for _ in range(_MOST_LEVELS):
        if not level:
            return found
        parents = _by_id(x for x in _referrers(level, heap) if id(x) not in found and is_new(x))
        found.update(parents)
        level = list(parents)
    return found | _by_id(filter(is_new, heap))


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
