"""Noticing a tensor that needs a gradient, and that a Julia function reaches by some side door.

Autograd follows only an operation's arguments. A search of those could not tell what the function
uses, nor see what a property or a global leads to. So its uses of torch are watched as it runs.
"""

import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from pybridge import _torch_private as private
from pybridge._autograd.nodes import nodes_below
from pybridge._memory.trees import leaves

_WITHOUT_VALUES = frozenset(
    """__get__ __len__ __repr__ size dim ndimension numel nelement stride element_size is_complex
    is_floating_point is_contiguous""".split()  # noqa: SIM905
)
_DATA = torch.Tensor.data.__get__  # type: ignore[attr-defined]


class _Thread(threading.local):
    depth = 0  # of the calls that are being watched


_thread = _Thread()


def is_watching() -> bool:
    return _thread.depth > 0


def tracked(tensor: torch.Tensor) -> torch.Tensor | None:
    """`tensor`, or what it wraps, if that needs a gradient.

    Each of `torch.func`'s transforms wraps a tensor, and speaks only for itself.
    """
    while not tensor.requires_grad:
        if not private.is_transformed(tensor):
            return None
        tensor = private.untransformed(tensor)
    return tensor


class OutsideTensors(torch.overrides.TorchFunctionMode):
    """Finds a tensor that needs a gradient, is used after `start`, and was not made since.

    Gradients are on meanwhile, so that a result shows what it came from even if the code that
    computed it cannot be watched, as TorchScript cannot. `no_grad` is how to ask for a constant.
    """

    def __init__(self) -> None:
        self._own: dict[int, weakref.ref[torch.Tensor]] = {}
        self._found: str | None = None
        self._is_on = False

    def start(self, kept: Iterable[torch.Tensor]) -> None:
        """Julia already has handles on `kept`, whose uses torch cannot see."""
        for tensor in _needing_gradients(kept):
            self._found = _described(tensor)
        torch.set_grad_enabled(True)
        self.__enter__()  # type: ignore[no-untyped-call]
        self._is_on, _thread.depth = True, _thread.depth + 1

    def stop(self) -> None:
        if self._is_on:
            self._is_on, _thread.depth = False, _thread.depth - 1
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
            torch.set_grad_enabled(False)  # as it is in the forward pass of any Function

    def check(self) -> None:
        if self._found:
            raise TypeError(
                f"the Julia function uses a {self._found} that needs a gradient and would get "
                "none, since it is inside an object, a closure or a global. Pass it as an argument "
                "of its own, or in a tuple, a list or a dict's values. To make it a constant, "
                "detach() it or freeze its module before the call, or use it under torch.no_grad()."
            )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_read = getattr(func, "__name__", "") not in _WITHOUT_VALUES or func == _DATA
        if not is_read or self._found or not torch.is_grad_enabled():
            return func(*args, **kwargs or {})
        used = _tensors(args, kwargs)
        for tensor in filter(self._is_outside, _needing_gradients(used)):
            self._found = _described(tensor)
        result = func(*args, **kwargs or {})
        for tensor in _needing_gradients(used + _tensors((result,))):
            self._own[id(tensor)] = weakref.ref(tensor)
        return result

    def _is_outside(self, tensor: torch.Tensor) -> bool:
        if (known := self._own.get(id(tensor))) and known() is tensor:
            return False
        ends = [node.variable for node in nodes_below([tensor]) if hasattr(node, "variable")]
        return not ends or any(end is tensor or self._is_outside(end) for end in ends)


def _tensors(args: Any, keywords: Any = None) -> list[torch.Tensor]:
    is_flat = not keywords and not any(isinstance(x, (tuple, list, dict)) for x in args)
    return [x for x in (args if is_flat else leaves([args, keywords])) if torch.is_tensor(x)]


def _needing_gradients(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [found for found in map(tracked, tensors) if found is not None]


def _described(tensor: torch.Tensor) -> str:
    return f"{type(tensor).__name__} of shape {tuple(tensor.shape)}"
