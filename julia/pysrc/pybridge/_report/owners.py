"""The names to which memory is charged."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from pybridge._report.edges import spell

Kind = Literal[
    "variable",  # or an attribute of one
    "attribute",  # of a module or a tensor, and neither a parameter nor a buffer
    "hook",
    "cache",
    "ring",
    "ours",
    "history",
    "traceback",
    "global",  # Julia's, from here
    "constant",
    "constant array",
    "running",
    "bridge",
    "queued",
    "uncollected",
    "node hook",  # with no name, from here
    "context",
    "gradient",
    "outside",
    "garbage",
]
IN_JULIA = frozenset({"global", "constant", "constant array", "running", "bridge", "uncollected"})
NAMELESS = frozenset({"uncollected", "node hook", "context", "gradient", "outside", "garbage"})
# These let go at a `reclaim`, once nothing else holds the memory.
PASSIVE = frozenset({"bridge", "queued", "uncollected", "garbage"})
_MOST_STEPS = 12  # of a path that is shown whole
GRADIENT, UNCOLLECTED = "a gradient with a graph", "Julia's garbage"
Path = tuple[Any, ...]  # (name,) or (the parent's path, step, key)


@dataclass(eq=False, slots=True)
class Owner:
    """A reference that a user can remove, such as a variable, an attribute or a table of hooks."""

    path: Path
    kind: Kind
    made_at: str | None = None
    in_julia: bool = False  # it is, or is a part of, something that Julia holds
    attribute_of: list[int] = field(default_factory=list)  # the ids of those objects
    is_operator: bool = False
    serial: int = field(default_factory=itertools.count().__next__)  # for a repeatable order

    def __post_init__(self) -> None:
        self.in_julia = self.in_julia or self.kind in IN_JULIA


def prefixes(path: Path) -> Iterator[Path]:
    """The paths of the objects on the way to this one, the nearest first."""
    while len(path) > 1:
        path = path[0]
        yield path


def can_be_typed(path: Path) -> bool:
    """Whether `path` is an expression, which one through a closure or a set is not."""
    for _ in range(_MOST_STEPS):
        if len(path) == 1:
            break
        path, step, key = path
        if step not in ("attribute", "item") or key is ...:
            return False
    return len(path) == 1


def spell_path(path: Path) -> str:
    steps = []
    while len(path) > 1:
        path, step, key = path
        steps.append(spell(step, key))
    steps = [step for step in reversed(steps) if step]
    shown = steps if len(steps) <= _MOST_STEPS else [*steps[:6], "...", *steps[-5:]]
    return "".join([path[0], *shown])
