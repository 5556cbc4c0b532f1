"""Finding every live tensor, the name to charge it to, and every reference on the way.

The walk is breadth-first from the names that users know best, so each object goes to the owner
with the shortest path to it. Graphs, and the tensors behind views, wait until every name has had
its turn.
"""

import collections
import copy
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

from pybridge import _torch_private as private
from pybridge._ownership import Scoped
from pybridge._report import graph
from pybridge._report.edges import (
    LEAVES,
    Edge,
    array_class,
    class_attribute,
    edges,
    instance_dict,
    last_base,
)
from pybridge._report.julia import Julia
from pybridge._report.owners import GRADIENT, Kind, Owner, Path, can_be_typed
from pybridge._report.references import OPAQUE, References, Source

_CACHE = type(functools.cache(len))
_MOST_DIVISIONS = 4  # as in `trainer.engine.optimizer.state`
_DIVISIBLE = frozenset({"variable", "global", "constant"})  # whose parts a user can name


class Found(NamedTuple):
    value: Any  # a tensor, a storage, a NumPy array, a graph's node, or a `Hold` on memory
    owner: Owner
    path: Path
    through_graph: bool = False
    own_bytes: int | None = None  # that are in use, if it is held only through a view


class Root(NamedTuple):
    name: str
    value: Any
    kind: Kind = "variable"
    made_at: str | None = None


class _Step(NamedTuple):
    """A reference to follow."""

    value: Any
    source: Source
    owner: Owner
    path: Path
    divides: int = 0  # for how many more levels each attribute is to be an owner
    own_bytes: int | None = None

    def on(self, value: Any, path: Path | None = None) -> "_Step":
        return _Step(value, id(self.value), self.owner, path or self.path)


class Walk:
    def __init__(self, torch: Any, julia: Julia, references: References) -> None:
        self._torch, self._julia, self._references = torch, julia, references
        self._array = array_class()
        self._seen: dict[int, Any] = {}  # with the objects, so that no id is reused
        self._fenced: set[int] = set()
        self._found: list[Found] = []
        self._later: collections.deque[tuple[_Step, bool]] = collections.deque()
        self._parts: dict[tuple[Owner, str], Owner] = {}
        self._ways: dict[type, Callable[..., Iterable[_Step]]] = {}
        self._in_graph = False

    def fence_off(self, values: Iterable[Any]) -> None:
        """Never enter these."""
        for value in values:
            self._seen[id(value)] = value
            self._fenced.add(id(value))

    def has_seen(self, value: Any) -> bool:
        return id(value) in self._seen

    def has_memory(self, kind: type) -> bool:
        """Whether an instance may hold memory other than by references that Python can see."""
        return self._way_into(kind) in (Walk._in_tensor, Walk._in_storage, Walk._in_node)

    def leading_to_memory(self) -> list[Any]:
        """The objects seen so far through which memory is held."""
        ends = [*(id(found.value) for found in self._found), *(x.source for x, _ in self._later)]
        keys = self._references.leading_to(ends)
        return [self._seen[key] for key in keys if key in self._seen]

    def found(self) -> list[Found]:
        return self._found

    def visit(self, roots: Iterable[Root], within: Container[int] | None = None) -> None:
        """Walk from `roots`, through only the objects whose ids are `within`, if that is given."""
        models: list[_Step] = []  # first: a model's weights are the model's, whoever else has them
        others: list[_Step] = []
        shared: dict[Any, Owner] = {}
        for name, value, kind, made_at in roots:
            owner = shared.setdefault((name, made_at), Owner((name,), kind, made_at))
            step = _Step(value, owner, owner, owner.path, _MOST_DIVISIONS * (kind == "variable"))
            (models if issubclass(type(value), self._torch.nn.Module) else others).append(step)
        self._run(collections.deque([*models, *others]), within)

    def visit_graphs(self) -> None:
        """Walk the graphs of the tensors found so far, and the tensors that they are views of."""
        while self._later:
            step, self._in_graph = self._later.popleft()
            self._run(collections.deque([step]), None)
        self._in_graph = False

    def kept_by_graphs_of(self, tensors: Iterable[Any]) -> set[int]:
        """The ids of what `visit_graphs` would come upon, had these been found."""
        trial = copy.copy(self)
        trial._seen, trial._references = dict(self._seen), References()
        trial._found, trial._later = [], collections.deque()
        for tensor in tensors:
            trial._put_off(_Step(tensor, OPAQUE, OPAQUE, OPAQUE.path))
        trial.visit_graphs()
        return trial._seen.keys() - self._seen.keys()

    def _run(self, queue: collections.deque[_Step], within: Container[int] | None) -> None:
        seen, add = self._seen, self._references.add
        while queue:
            step = queue.popleft()
            key, kind = id(step.value), type(step.value)
            if kind in LEAVES or key in self._fenced:
                continue
            way = self._way_into(kind)
            if key in seen:
                add(self._user_of(step), key)
            elif way is Walk._in_node and not self._in_graph:
                self._later.append((step, True))
            elif within is None or key in within or way not in (Walk._in_object, Walk._in_module):
                seen[key] = step.value
                add(step.source, key)
                # A module's weights and a tensor's gradient go first, before another name has them.
                if way is Walk._in_module:
                    queue.extendleft(self._in_tables(step))
                (queue.extendleft if way is Walk._in_tensor else queue.extend)(way(self, step))

    def _way_into(self, kind: type) -> Callable[..., Iterable[_Step]]:
        if kind not in self._ways:
            ways = (
                (self._torch.Tensor, Walk._in_tensor),
                (self._torch.UntypedStorage, Walk._in_storage),
                (private.SavedTensor, Walk._in_saved),
                (self._torch.nn.Module, Walk._in_module),
                (self._array, Walk._in_array),
                (self._julia.value_classes, Walk._in_julia),
                ((type, types.ModuleType), Walk._in_namespace),
            )
            other = Walk._in_node if graph.is_node(kind) else Walk._in_object
            self._ways[kind] = next((way for cls, way in ways if issubclass(kind, cls)), other)
        return self._ways[kind]

    def _user_of(self, step: _Step) -> Source:
        """A scheduler or a trainer is no use without its optimiser or model, so it goes whole."""
        source, owners = step.source, (self._torch.nn.Module, self._torch.optim.Optimizer)
        if isinstance(source, Owner) and source.kind == "variable" and source.attribute_of:
            return source.attribute_of[0] if issubclass(type(step.value), owners) else source
        return source

    def _note(self, step: _Step) -> None:
        self._found.append(Found(step.value, step.owner, step.path, self._in_graph, step.own_bytes))

    def _part(self, step: _Step, name: str, value: Any, kind: Kind, parent: Any = None) -> _Step:
        """An attribute with a cure of its own. Like-named ones in one owner share that."""
        whole, path = step.owner, (step.path, "attribute", name)
        if whole.kind not in _DIVISIBLE or self._in_graph or not can_be_typed(path):
            return step.on(value, path)
        part = self._parts.setdefault((whole, name), Owner(path, kind, whole.made_at))
        part.in_julia = whole.in_julia
        part.attribute_of.append(id(parent or step.value))
        if part.path is not path:
            part.path = (whole.path, "attribute", f"*.{name}")
        return _Step(value, part, part, path)

    def _put_off(self, step: _Step) -> None:
        if (node := step.value.grad_fn) is not None:
            self._later.append((step.on(node), True))
        if (base := private.base(step.value)) is not None:
            self._later.append((step.on(base)._replace(own_bytes=0), self._in_graph))

    def _in_tensor(self, step: _Step) -> Iterator[_Step]:
        tensor, plain = step.value, (self._torch.Tensor, self._torch.nn.Parameter)
        self._note(step)
        self._put_off(step)
        attributes = list(instance_dict(tensor).items())
        if tensor.is_leaf or tensor.retains_grad:
            attributes.append(("grad", tensor.grad))
        for name, x in attributes:
            # Its graph may lead back here, as that of `backward(create_graph=True)` does.
            if issubclass(type(x), plain) and x.grad_fn is not None:
                part = self._part(step, name, x, "attribute")
                if name == "grad" and part.owner is step.owner:  # it has no name to be set by
                    nameless = Owner((GRADIENT,), "gradient", attribute_of=[id(tensor)])
                    part = part._replace(source=nameless)
                yield part
            elif x is not None:
                yield step.on(x, (step.path, "attribute", name))
        if type(tensor) not in plain:  # it may have slots
            slots = (edge for edge in edges(tensor) if edge[0] != "attribute")
            yield from (step.on(x, (step.path, s, k)) for s, k, x in slots)
        for name in (private.TENSOR_HOOKS, private.GRADIENT_HOOKS):
            if table := getattr(tensor, name):  # which torch holds too, where no collector looks
                yield self._part(step, name, table, "hook", OPAQUE)

    def _in_storage(self, step: _Step) -> Iterable[_Step]:
        self._note(step)
        return ()

    def _in_saved(self, step: _Step) -> Iterable[_Step]:
        return map(step.on, graph.in_saved(step.value))

    def _in_namespace(self, _step: _Step) -> Iterable[_Step]:
        """Modules and classes are roots, under their own names."""
        return ()

    def _in_node(self, step: _Step) -> Iterator[_Step]:
        node = step.value
        self._note(step)
        self._references.add(OPAQUE, id(node))
        below = (child for child, _ in node.next_functions)
        yield from (step.on(x) for x in (*graph.kept_by(node), *below) if x is not None)
        yield from map(step.on, list(instance_dict(node).values()))  # a custom Function's ctx

    def _in_tables(self, step: _Step) -> Iterator[_Step]:
        for name in private.MODULE_TABLES:
            members = _members(instance_dict(step.value).get(name))
            yield from (step.on(x, (step.path, s, k)) for s, k, x in members)

    def _in_module(self, step: _Step) -> Iterator[_Step]:
        for name, item in list(instance_dict(step.value).items()):
            is_empty = issubclass(type(item), dict) and dict.__len__(item) == 0
            if not (name in private.MODULE_TABLES or type(item) in LEAVES or is_empty):
                is_hooks = name.startswith("_") and private.HOOK_TABLE_SUFFIX in name
                yield self._part(step, name, item, "hook" if is_hooks else "attribute")

    def _in_array(self, step: _Step) -> Iterator[_Step]:
        base = step.on(last_base(step.value), (step.path, "attribute", "base"))
        if issubclass(type(base.value), self._torch.Tensor):
            owner = _labelled(step.owner, base.path) if step.divides else step.owner
            yield base._replace(owner=owner, own_bytes=self._array.nbytes.__get__(step.value))
        else:
            self._note(step)  # `torch.from_numpy` may share its memory
            yield base
        yield from self._in_object(step._replace(divides=0))

    def _in_julia(self, step: _Step) -> Iterator[_Step]:
        self._references.add(OPAQUE, id(step.value))
        for hold in self._julia.holds_in(step.value):
            step.owner.made_at = step.owner.made_at or hold.made_at
            if hold.address:
                self._references.add(id(step.value), id(hold))
                self._note(step.on(hold))
            else:
                yield step.on(hold.value)

    def _in_cache(self, step: _Step) -> Iterator[_Step]:
        cache = Owner(step.path, "cache", None, step.owner.in_julia, [id(step.value)])
        function = instance_dict(step.value).get("__wrapped__")
        for how, _, x in edges(step.value):
            is_cached = how == "unnamed" and x is not function
            yield _Step(x, cache, cache, step.path) if is_cached else step.on(x)

    def _in_object(self, step: _Step) -> Iterator[_Step]:
        value, owner, kind = step.value, step.owner, type(step.value)
        if owner.kind in _DIVISIBLE and not self._in_graph:
            if kind is _CACHE and can_be_typed(step.path):
                yield from self._in_cache(step)
                return
            if issubclass(kind, Scoped):
                owner = dataclasses.replace(owner, path=step.path, is_operator=True)
        is_optimizer = step.divides and issubclass(kind, self._torch.optim.Optimizer)
        divides = step.divides > 1 and not is_optimizer and _can_lose_attributes(kind)
        for how, key, item in edges(value):
            if type(item) in LEAVES:
                continue
            path = (step.path, how, key)
            if how == "attribute" and divides:
                part = Owner(path, "variable", attribute_of=[id(value)])
                yield _Step(item, part, part, path, step.divides - 1)
            elif how == "attribute" and is_optimizer:  # a row for its state, but it goes whole
                yield _Step(item, id(value), _labelled(owner, path), path)
            else:
                yield _Step(item, id(value), owner, path)


def _labelled(owner: Owner, path: Path) -> Owner:
    return dataclasses.replace(owner, path=path)


def _can_lose_attributes(kind: type) -> bool:
    """Not a frozen dataclass, nor one of our own objects."""
    is_ours = str(class_attribute(kind, "__module__")).partition(".")[0] == "pybridge"
    return not is_ours and not inspect.isfunction(class_attribute(kind, "__delattr__"))


def _members(table: Any) -> list[Edge]:
    """A module's parameters, buffers or children as users write them: `model.fc`, `model[0]`."""
    is_torchs = isinstance(table, dict) or type(table).__module__.startswith("torch.")
    return [
        ("item", int(key), x) if key.isdecimal() else ("attribute", key, x)
        for key, x in (table.items() if is_torchs else ())  # TorchScript keeps its own in C++
    ]
