"""Emptying modules, optimisers and tensors, whatever names still refer to them."""

import collections
import functools
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from pybridge import _gate
from pybridge import _torch_private as private
from pybridge._calls import JuliaValue
from pybridge._memory.moving import is_held_once
from pybridge._memory.trees import CONTAINERS, attributes, items_in
from pybridge._objective import Objective
from pybridge._objective.weights import close_objectives_over
from pybridge._ownership import Scoped

_CACHE = type(functools.cache(len))
_OWNERS = (torch.nn.Module, torch.optim.Optimizer)
_RELEASABLE = (torch.Tensor, *_OWNERS, Objective, Scoped, JuliaValue, _CACHE)
_DATA = (torch.utils.data.Dataset, torch.utils.data.DataLoader)
_MOST_OBJECTS = 3  # on the way to a tensor: an encoder-decoder's cache, its half, and a layer


def _refuse() -> NoReturn:
    raise RuntimeError(
        "this tensor was emptied by pybridge.release, along with its model or optimizer if it "
        "had one. Make or load it again."
    )


class ReleasedTensor(torch.Tensor):
    """What a released tensor becomes. An empty tensor would give answers, and wrong ones."""

    @classmethod
    def __torch_function__(cls, *_arguments: Any, **_options: Any) -> NoReturn:
        _refuse()

    def __repr__(self) -> str:  # type: ignore[override]
        return "<released tensor>"


def _contents(roots: tuple[Any, ...]) -> Iterator[Any]:
    """The releasable objects in `roots`, each once."""
    pending = collections.deque((root, _MOST_OBJECTS) for root in roots)
    depths: dict[int, int] = {}
    while pending:
        value, depth = pending.popleft()
        is_new = id(value) not in depths
        if depths.get(id(value), -1) >= depth:
            continue
        depths[id(value)] = depth
        if isinstance(value, _RELEASABLE):
            yield from [value] if is_new else []
            # Not the objects that it refers to, such as its trainer, which has other models.
            inner = vars(value) if isinstance(value, _OWNERS) else {}
            pending += ((x, 0) for name, x in inner.items() if not _is_hook_table(name, x))
            if isinstance(value, torch.jit.ScriptModule):  # whose tables are in C++
                pending += ((x, 0) for x in (*value.parameters(), *value.buffers()))
        elif isinstance(value, CONTAINERS):
            pending += ((item, depth) for item in items_in(value))
        elif depth and (depth == _MOST_OBJECTS or not isinstance(value, _DATA)):
            pending += ((item, depth - 1) for item in (attributes(value) or {}).values())


def _is_hook_table(name: str, value: Any) -> bool:
    return name.startswith("_") and private.HOOK_TABLE_SUFFIX in name and isinstance(value, dict)


def _drop_references(owner: Any) -> None:
    """Let go of hooks and helpers, and so of what only they hold. What others share is kept."""
    for name, value in list(vars(owner).items()):
        if _is_hook_table(name, value):
            value.clear()
        elif not isinstance(value, _RELEASABLE) and any(
            isinstance(x, torch.Tensor) and type(x) is not ReleasedTensor
            for x in _contents((value,))
        ):
            vars(owner)[name] = None


def release(*objects: Any) -> None:
    """Empty tensors, modules and optimisers in one go, though other names still refer to them.

    Later use of them is an error. An optimiser takes its parameters with it, and a module drops
    its hooks. Memory that another alias still uses, such as a view or a Julia handle, stays valid
    until that alias goes too. An Objective is closed, an Operator drops its graph, and a Julia
    value gets ``release!``.

    Containers are searched, and so are the attributes of other objects, three deep: a scheduler, a
    trainer, a transformer's output and its cache. An object's data sets are spared.
    """
    for value in objects:
        is_searched = isinstance(value, _RELEASABLE + CONTAINERS) or attributes(value) is not None
        if value is not None and not is_searched:
            raise TypeError(
                f"cannot release a {type(value).__name__}, so nothing was released. Pass tensors, "
                "modules, optimizers, Objectives, Julia values, or objects that hold them."
            )
    found = list(_contents(objects))
    tensors = [x for x in found if isinstance(x, torch.Tensor) and type(x) is not ReleasedTensor]
    julia_values = tuple(x for x in found if isinstance(x, JuliaValue))
    if julia_values:
        _gate.request("release!", julia_values)
    for value in found:
        if isinstance(value, Objective):
            value.close()
        elif isinstance(value, Scoped):
            value._held.release()
        elif isinstance(value, _CACHE):
            value.cache_clear()
    close_objectives_over(tensors, "this Objective was closed when its model was released.")
    # Outputs first: their graphs hold the parameters, and a tensor held by none is simplest.
    for tensor in sorted(tensors, key=lambda x: x.grad_fn is None):
        _empty(tensor)
    for value in found:
        if isinstance(value, _OWNERS):
            _drop_references(value)


def _empty(tensor: torch.Tensor) -> None:
    """Drop this tensor's hold on its storage. The storage goes with its last alias, not before."""
    if tensor.is_leaf or tensor.retains_grad:
        tensor.grad = None
    if private.swap_contents and is_held_once(tensor):
        # All of it goes, even a view's base. torch allows this only when nothing else holds it.
        private.swap_contents(tensor, torch.empty(0, device="cpu"))
    else:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)  # so that a graph that saved it throws
        if private.base(tensor) is None:
            tensor.detach_()
        if tensor.layout is torch.strided:
            tensor.data = tensor.new_empty(0)
    vars(tensor).clear()
    tensor.__class__ = ReleasedTensor
