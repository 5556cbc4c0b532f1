"""Working back from memory to the holders that no familiar name reaches.

Walking every module forwards takes seconds, so that walk is confined to what leads to memory.
"""

import bisect
import collections
import gc
import itertools
import sys
import types
from array import array as packed
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pybridge._report.edges import array_class, last_base, whole_array

_MOST_LEVELS = 16  # of dicts and tuples that the collector does not list
_AT_ONCE = 256  # objects; a list for each of many more would start a collection
_LEAST_ARRAY = 2**16  # bytes; libraries keep many smaller arrays, which no tensor shares


def _by_id(objects: Iterable[Any]) -> dict[int, Any]:
    return {id(x): x for x in objects}


class _Referrers:
    """Who among `objects` refers to what. It reads them once, however long a way back is."""

    def __init__(self, objects: list[Any]) -> None:
        import numpy  # here, since importing pybridge must not need it

        counts, targets = packed("i"), packed("Q")
        for start in range(0, len(objects), _AT_ONCE):
            referents = list(map(gc.get_referents, objects[start : start + _AT_ONCE]))
            counts.extend(map(len, referents))
            targets.extend(map(id, itertools.chain(*referents)))
        ids = numpy.asarray(targets)
        sources = numpy.arange(len(objects), dtype=numpy.int32).repeat(counts)[ids.argsort()]
        ids.sort()  # which sorts `targets`, whose memory it shares
        self._objects, self._sources, self._targets = objects, sources.data, targets

    def of(self, key: int) -> Iterator[Any]:
        """Those that refer to the object with this id, in their own order."""
        start, stop = (f(self._targets, key) for f in (bisect.bisect_left, bisect.bisect_right))
        return map(self._objects.__getitem__, sorted(self._sources[start:stop]))

    def leading_to(self, keys: Iterable[int], passes: Callable[[Any], bool]) -> dict[int, Any]:
        """By id, all that lead to one of `keys`, through only those that `passes` accepts."""
        found, queue = dict[int, Any](), list(keys)
        for key in queue:
            for x in self.of(key):
                if id(x) not in found and passes(x):
                    found[id(x)] = x
                    queue.append(id(x))
        return found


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
    if found:
        found |= _Referrers(list(itertools.chain(*levels))).leading_to(found, lambda _: True)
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

    if not holders:
        return {}
    referrers = _Referrers(list(itertools.filterfalse(is_known, heap)))
    return _by_id(filter(is_new, holders)) | referrers.leading_to(map(id, holders), is_new)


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
