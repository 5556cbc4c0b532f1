"""Emptying modules, optimisers and tensors, whatever names still refer to them."""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from pybridge import _gate
from pybridge._calls import JuliaValue
from pybridge._memory.moving import is_held_once
from pybridge._objective import Objective
from pybridge._objective.engine import close_engines_over

_CONTAINERS = (list, tuple, set, frozenset, dict)
_RELEASABLE = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer, Objective, JuliaValue)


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
    pending, seen = list(roots), set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, _RELEASABLE):
            yield value
        if isinstance(value, (torch.nn.Module, torch.optim.Optimizer)):
            pending += vars(value).values()
        elif isinstance(value, _CONTAINERS):
            pending += value.values() if isinstance(value, dict) else value


def release(*objects: Any) -> None:
    """Empty tensors, modules and optimisers in one go, though other names still refer to them.

    Later use of them is an error. An optimiser takes its parameters with it. Memory that another
    alias still uses, such as a view or a Julia handle, stays valid until that alias goes too.
    Lists, tuples and dicts are searched; an Objective is closed; a Julia value gets ``release!``.
    """
    for value in objects:
        if value is not None and not isinstance(value, _RELEASABLE + _CONTAINERS):
            raise TypeError(
                f"cannot release a {type(value).__name__}, so nothing was released. Pass tensors, "
                "modules, optimizers, Objectives, Julia values, or lists, tuples and dicts of them."
            )
    found = list(_contents(objects))
    tensors = [x for x in found if isinstance(x, torch.Tensor) and type(x) is not ReleasedTensor]
    julia_values = tuple(x for x in found if isinstance(x, JuliaValue))
    if julia_values:
        _gate.request("release!", julia_values)
    for value in found:
        if isinstance(value, Objective):
            value.close()
    close_engines_over(tensors, "this Objective was closed when its model was released.")
    # Outputs first: their graphs hold the parameters, and a tensor held by none is simplest.
    for tensor in sorted(tensors, key=lambda x: x.grad_fn is None):
        _empty(tensor)


def _empty(tensor: torch.Tensor) -> None:
    """Drop this tensor's hold on its storage. The storage goes with its last alias, not before."""
    if tensor.is_leaf or tensor.retains_grad:
        tensor.grad = None
    swap = getattr(torch._C, "_swap_tensor_impl", None)
    if swap and is_held_once(tensor):
        # All of it goes, even a view's base. torch allows this only when nothing else holds it.
        swap(tensor, torch.empty(0, device="cpu"))
    else:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)  # so that a graph that saved it throws
        if tensor._base is None:
            tensor.detach_()
        if tensor.layout is torch.strided:
            tensor.data = tensor.new_empty(0)
    vars(tensor).clear()
    tensor.__class__ = ReleasedTensor
