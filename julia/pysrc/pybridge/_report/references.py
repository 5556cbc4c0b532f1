"""Which owners must go before an object is freed.

The walk records each reference that it meets. One that a user can remove is recorded as its
`Owner`, and any other as the id of the object that has it. So the owners to remove are those found
by going back from an object through ids alone.
"""

from collections.abc import Container, Iterable, Iterator

from pybridge._report.owners import PASSIVE, Owner

Source = Owner | int
Owners = frozenset[Owner]

# Marks what a graph or a Julia value holds. No collector frees a cycle that passes through those.
OPAQUE = Owner(("",), "garbage")


class References:
    def __init__(self) -> None:
        self._sources: dict[int, list[Source]] = {id(OPAQUE): [OPAQUE]}
        self._owners: dict[int, Owners] = {}
        # Equal sets are one object, and each union is taken once, which keeps the time linear.
        self._unions: dict[frozenset[Owners | Owner], Owners] = {}
        self._distinct: dict[Owners, Owners] = {}

    def add(self, source: Source, key: int) -> None:
        self._sources.setdefault(key, []).append(source)

    def leading_to(self, ends: Iterable[Source]) -> set[int]:
        """The ids among these, and those of all that refers to them, however indirectly."""
        reached: set[Source] = set()
        pending = list(ends)
        while pending:
            if (source := pending.pop()) not in reached:
                reached.add(source)
                if isinstance(source, Owner):
                    pending += source.attribute_of
                else:
                    pending += self._sources.get(source, ())
        return {key for key in reached if isinstance(key, int)}

    def owners_of(self, keys: Iterable[int]) -> Owners:
        """What must go for all of these to be freed. Ask only once the walk has ended."""
        return self._union(self._owners.get(key) or self._solve(key) for key in keys)

    def needed(self, owners: Iterable[Owner]) -> list[Owner]:
        """Those to act on: not an attribute whose object goes with the others."""
        active = dict.fromkeys(owner for owner in owners if owner.kind not in PASSIVE)
        return [owner for owner in active if not self._goes_with(owner, active)]

    def _goes_with(self, owner: Owner, others: Container[Owner]) -> bool:
        pending, seen = [owner], {owner}
        while pending:
            above = self.owners_of(pending.pop().attribute_of)
            if not above or OPAQUE in above:
                return False
            staying = [x for x in above - seen if x not in others and x.kind not in PASSIVE]
            seen.update(staying)
            pending += staying
        return True

    def _union(self, parts: Iterable[Owners | Owner]) -> Owners:
        key = frozenset(parts)
        if key not in self._unions:
            union = frozenset().union(*((x,) if isinstance(x, Owner) else x for x in key))
            self._unions[key] = self._distinct.setdefault(union, union)
        return self._unions[key]

    def _solve(self, start: int) -> Owners:
        known = self._owners
        for cycle in self._cycles_above(start):
            sources = (source for key in cycle for source in self._sources.get(key, ()))
            parts = (x if isinstance(x, Owner) else known.get(x, frozenset()) for x in sources)
            known.update(dict.fromkeys(cycle, self._union(parts)))
        return known[start]

    def _cycles_above(self, start: int) -> Iterator[list[int]]:
        """The unsolved strongly connected components that lead to `start`, the farthest first."""
        trail, places, starts = [start], {start: 0}, [0]
        calls = [(start, iter(self._sources.get(start, ())))]
        while calls:
            key, sources = calls[-1]
            for source in sources:
                if isinstance(source, Owner) or source in self._owners:
                    continue
                if source not in places:
                    places[source] = len(trail)
                    starts.append(len(trail))
                    trail.append(source)
                    calls.append((source, iter(self._sources.get(source, ()))))
                    break
                while starts[-1] > places[source]:
                    starts.pop()
            else:
                calls.pop()
                if starts[-1] == places[key]:
                    yield trail[starts[-1] :]
                    del trail[starts.pop() :]
