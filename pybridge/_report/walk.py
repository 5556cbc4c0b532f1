"""Finding every live tensor, and the name by which it is held.

The walk is breadth-first from the names that users know best, so each object goes to the holder
with the shortest path to it.
"""

import collections
import types
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from pybridge._report.edges import LEAVES, Step, edges, instance_dict, spell

Kind = Literal[
    "variable",
    "model",
    "optimizer",
    "history",
    "traceback",
    "julia",
    "queued",
    "outside",
    "garbage",
]
Path = tuple[Any, ...]  # (name,) or (the parent's path, step, key)

_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


@dataclass(eq=False)
class Owner:
    """A name to which memory is charged."""

    path: Path
    kind: Kind
    made_at: str | None = None
    others: list["Owner"] = field(default_factory=list)  # that reach the same memory

    def note_other(self, other: "Owner") -> None:
        if other is not self and len(self.others) < 4 and other not in self.others:
            self.others.append(other)


Found = tuple[Any, Owner, Path]  # a tensor


@dataclass(frozen=True)
class Root:
    name: str
    value: Any
    kind: Kind = "variable"
    made_at: str | None = None


def spell_path(path: Path) -> str:
    steps = []
    while len(path) > 1:
        path, step, key = path
        steps.append(spell(step, key))
    steps = [step for step in reversed(steps) if step]
    shown = steps if len(steps) <= 12 else [*steps[:6], "...", *steps[-5:]]
    return "".join([path[0], *shown])


class Walk:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._owners: dict[int, Owner | None] = {}
        self._visited: list[Any] = []  # so that no id is reused during the walk
        self._tensors: list[Found] = []

    def fence_off(self, values: Iterable[Any]) -> None:
        """Never enter these."""
        for value in values:
            self._owners[id(value)] = None
            self._visited.append(value)

    def finish(self) -> list[Found]:
        """The tensors. A walk may have come upon itself, and that cycle would pin all it saw."""
        self._visited.clear()
        return self._tensors

    def has_seen(self, value: Any) -> bool:
        return id(value) in self._owners

    def visit(self, roots: Iterable[Root], within: Container[int] | None = None) -> None:
        """Walk from `roots`, through only the objects whose ids are `within`, if that is given."""
        nn_module, tensor_class = self._torch.nn.Module, self._torch.Tensor
        optimizer = self._torch.optim.Optimizer
        worth_naming = (nn_module, tensor_class, optimizer, list, dict)
        # With each value go its owner, its path, and whether that owner's name may still grow.
        queue: collections.deque[tuple[Any, Owner, Path, bool]] = collections.deque()
        for root in roots:
            owner = Owner((root.name,), root.kind, root.made_at)
            entry = (root.value, owner, owner.path, root.kind == "variable")
            if issubclass(type(root.value), nn_module):
                queue.appendleft(entry)  # a model's weights are the model's, whoever else has them
            else:
                queue.append(entry)
        while queue:
            value, owner, path, growing = queue.popleft()
            kind = type(value)
            if kind in LEAVES or issubclass(kind, (type, types.ModuleType)):
                continue
            if within is not None and id(value) not in within:
                continue
            if id(value) in self._owners:
                first = self._owners[id(value)]
                if (
                    first
                    and owner.kind not in ("outside", "garbage")
                    and issubclass(kind, worth_naming)
                ):
                    first.note_other(owner)
                continue
            self._owners[id(value)] = owner
            self._visited.append(value)
            if issubclass(kind, tensor_class):
                self._tensors.append((value, owner, path))
                queue.extendleft((x, owner, (path, s, k), False) for s, k, x in self._parts(value))
            elif issubclass(kind, nn_module):
                if growing:
                    owner.kind = "model"
                queue.extendleft((x, owner, (path, s, k), False) for s, k, x in _members(value))
            else:
                sub_kind: Kind = "optimizer" if issubclass(kind, optimizer) else owner.kind
                for step, key, item in edges(value):
                    if type(item) in LEAVES:
                        continue
                    longer = (path, step, key)
                    if growing and step == "attribute":  # `trainer.optimizer.state`
                        queue.append((item, Owner(longer, sub_kind), longer, True))
                    else:
                        queue.append((item, owner, longer, False))

    def _parts(self, tensor: Any) -> list[tuple[Step, Any, Any]]:
        parts: list[tuple[Step, Any, Any]] = [
            ("attribute", name, item) for name, item in instance_dict(tensor).items()
        ]
        if tensor.is_leaf or tensor.retains_grad:
            parts.append(("attribute", "grad", tensor.grad))
        return parts


def _members(module: Any) -> list[tuple[Step, Any, Any]]:
    """A module's attributes as users write them: `model.fc.weight`, `model[0]`."""
    members: list[tuple[Step, Any, Any]] = []
    for name, item in instance_dict(module).items():
        if name in _MODULE_TABLES and isinstance(item, dict):
            members += [
                ("item", int(key), x) if key.isdecimal() else ("attribute", key, x)
                for key, x in item.items()
            ]
        else:
            members.append(("attribute", name, item))
    return members
