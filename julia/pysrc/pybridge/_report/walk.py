"""Finding every live tensor, and the name by which it is held.

The walk is breadth-first from the names that users know best, so each object goes to the holder
with the shortest path to it. Graphs wait until every name has had its turn.
"""

import collections
import copy
import functools
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

from pybridge import _torch_private as private
from pybridge._ownership import Scoped
from pybridge._report import graph
from pybridge._report.edges import LEAVES, Edge, array_class, edges, instance_dict, last_base
from pybridge._report.julia import Julia
from pybridge._report.owners import NAMELESS, Kind, Owner, Path

_CACHE = type(functools.cache(len))
_DIVISIBLE = frozenset({"variable", "model", "optimizer", "global", "constant", "running"})

# A value, its owner, its path, and whether that owner's name may still grow.
_Entry = tuple[Any, Owner, Path, bool]


class Found(NamedTuple):
    value: Any  # a tensor, a storage, or a `Hold` on memory
    owner: Owner
    path: Path
    through_graph: bool = False
    own_bytes: int | None = None  # of the NumPy array through which it is held


class Root(NamedTuple):
    name: str
    value: Any
    kind: Kind = "variable"
    made_at: str | None = None


class Walk:
    def __init__(self, torch: Any, julia: Julia | None = None) -> None:
        self._torch, self._julia = torch, julia
        self._array = array_class()
        self._julia_values = julia.value_classes if julia else ()
        self._owners: dict[int, Owner | None] = {}
        self._visited: list[Any] = []  # so that no id is reused during the walk
        self._found: list[Found] = []
        self._graphs: collections.deque[tuple[Any, Owner, Path]] = collections.deque()
        self._nodes: dict[int, Any] = {}
        self._parts: dict[tuple[Owner, str], Owner] = {}
        self._in_graph = False

    def fence_off(self, values: Iterable[Any]) -> None:
        """Never enter these."""
        for value in values:
            self._owners[id(value)] = None
            self._visited.append(value)

    def finish(self) -> list[Found]:
        """The memory. A walk may have come upon itself, and that cycle would pin all it saw."""
        self._visited.clear()
        self._nodes.clear()
        self._graphs.clear()
        return self._found

    def has_seen(self, value: Any) -> bool:
        return id(value) in self._owners

    def visit(self, roots: Iterable[Root], within: Container[int] | None = None) -> None:
        """Walk from `roots`, through only the objects whose ids are `within`, if that is given."""
        queue: collections.deque[_Entry] = collections.deque()
        shared: dict[Any, Owner] = {}
        for name, value, kind, made_at in roots:
            owner = shared.setdefault((name, made_at), Owner((name,), kind, made_at))
            entry = (value, owner, owner.path, kind == "variable")
            if issubclass(type(value), self._torch.nn.Module):
                queue.appendleft(entry)  # a model's weights are the model's, whoever else has them
            else:
                queue.append(entry)
        self._run(queue, within)

    def visit_graphs(self) -> None:
        """Walk what the graphs of the tensors found so far keep for their backward pass."""
        self._in_graph = True
        while self._graphs:
            node, owner, path = self._graphs.popleft()
            kept = graph.kept_below(node, self._nodes)
            self._run(collections.deque((x, owner, path, False) for x in kept), None)
        self._in_graph = False

    def kept_by_graphs_of(self, tensors: Iterable[Any]) -> set[int]:
        """The ids of what `visit_graphs` would come upon, had these been found."""
        trial = copy.copy(self)
        trial._owners, trial._nodes = dict(self._owners), dict(self._nodes)
        trial._found, trial._graphs = [], collections.deque()
        nobody = Owner(("",), "garbage")
        for tensor in tensors:
            trial._graphs.extend((node, nobody, nobody.path) for node in graph.nodes_of(tensor))
        trial.visit_graphs()
        return trial._owners.keys() - self._owners.keys()

    def _run(self, queue: collections.deque[_Entry], within: Container[int] | None) -> None:
        torch = self._torch
        with_memory = (torch.Tensor, torch.UntypedStorage, self._array)
        worth_naming = (torch.nn.Module, torch.Tensor, torch.optim.Optimizer, list, dict)
        while queue:
            entry = value, owner, path, _ = queue.popleft()
            kind = type(value)
            if kind in LEAVES or issubclass(kind, (type, types.ModuleType)):
                continue
            if id(value) in self._owners:
                first = self._owners[id(value)]
                if first and not self._in_graph and issubclass(kind, worth_naming):
                    first.note_other(owner)
                continue
            if within is not None and id(value) not in within and not issubclass(kind, with_memory):
                continue
            self._owners[id(value)] = owner
            self._visited.append(value)
            if issubclass(kind, torch.Tensor):
                self._found.append(Found(value, owner, path, self._in_graph))
                queue.extendleft(self._in_tensor(value, owner, path))
            elif kind is torch.UntypedStorage:
                self._found.append(Found(value, owner, path, self._in_graph))
            elif kind is private.SavedTensor:
                queue.extend((x, owner, path, False) for x in graph.in_saved(value))
            elif issubclass(kind, torch.nn.Module):
                self._enter_module(entry, queue)
            elif issubclass(kind, self._array):
                queue.extend(self._in_array(entry))
            elif issubclass(kind, self._julia_values):
                queue.extend(self._in_julia(value, owner, path))
            else:
                queue.extend(self._in_object(entry))

    def _in_tensor(self, tensor: Any, owner: Owner, path: Path) -> Iterator[_Entry]:
        self._graphs.extend((node, owner, path) for node in graph.nodes_of(tensor))
        parts = list(instance_dict(tensor).items())
        if tensor.is_leaf or tensor.retains_grad:
            parts.append(("grad", tensor.grad))
        if type(tensor) not in (self._torch.Tensor, self._torch.nn.Parameter):
            yield from ((x, owner, (path, s, k), False) for s, k, x in edges(tensor))  # its slots
        yield from ((x, owner, (path, "attribute", name), False) for name, x in parts)
        if table := getattr(tensor, private.TENSOR_HOOKS):
            hooks = (path, "attribute", private.TENSOR_HOOKS)
            yield table, self._part(owner, hooks, "hook"), hooks, False

    def _enter_module(self, entry: _Entry, queue: collections.deque[_Entry]) -> None:
        module, owner, path, growing = entry
        if growing:
            owner.kind = "model"
        for name, item in instance_dict(module).items():
            if name in private.MODULE_TABLES:
                queue.extendleft((x, owner, (path, s, k), False) for s, k, x in _members(item))
            elif type(item) not in LEAVES and not (
                issubclass(type(item), dict) and _is_empty(item)
            ):
                longer = (path, "attribute", name)
                part = self._part(
                    owner, longer, "hook" if private.HOOK_TABLE_SUFFIX in name else "attribute"
                )
                queue.append((item, part, longer, False))

    def _part(self, owner: Owner, path: Path, kind: Kind) -> Owner:
        """The owner of an attribute that has a cure of its own. Like-named ones share it."""
        if owner.kind not in _DIVISIBLE or self._in_graph:
            return owner
        name = path[-1]
        part = self._parts.setdefault((owner, name), Owner(path, kind, owner.made_at, owner))
        if part.path is not path:
            part.path = (owner.path, "attribute", f"*.{name}")
        return part

    def _in_array(self, entry: _Entry) -> Iterator[_Entry]:
        array, owner, path, growing = entry
        base, longer = last_base(array), (path, "attribute", "base")
        if issubclass(type(base), self._torch.Tensor):
            self.fence_off([base])
            owner = Owner(longer, owner.kind) if growing else owner
            used = self._array.nbytes.__get__(array)
            self._found.append(Found(base, owner, longer, self._in_graph, used))
        else:
            yield base, owner, longer, False
        yield from self._in_object(entry)

    def _in_julia(self, value: Any, owner: Owner, path: Path) -> Iterator[_Entry]:
        for hold in self._julia.holds_in(value) if self._julia else ():
            owner.made_at = owner.made_at or hold.made_at
            if hold.address:
                self._found.append(Found(hold, owner, path, self._in_graph))
            else:
                yield hold.value, owner, path, False

    def _in_object(self, entry: _Entry) -> Iterator[_Entry]:
        value, owner, path, growing = entry
        own_cure = type(value) is _CACHE or issubclass(type(value), Scoped)
        if own_cure and owner.kind not in NAMELESS and not self._in_graph:
            kind: Kind = "cache" if type(value) is _CACHE else "operator"
            owner, growing = Owner(path, kind, owner.made_at, owner), False
        is_optimizer = issubclass(type(value), self._torch.optim.Optimizer)
        for step, key, item in edges(value):
            if type(item) in LEAVES:
                continue
            longer = (path, step, key)
            if growing and step == "attribute":  # `trainer.optimizer.state`
                yield item, Owner(longer, "optimizer" if is_optimizer else owner.kind), longer, True
            else:
                yield item, owner, longer, False


def _is_empty(table: dict[Any, Any]) -> bool:
    return dict.__len__(table) == 0


def _members(table: Any) -> list[Edge]:
    """A module's parameters, buffers or children as users write them: `model.fc`, `model[0]`."""
    is_torchs = isinstance(table, dict) or type(table).__module__.startswith("torch.")
    return [
        ("item", int(key), x) if key.isdecimal() else ("attribute", key, x)
        for key, x in (table.items() if is_torchs else ())  # TorchScript keeps its own in C++
    ]
