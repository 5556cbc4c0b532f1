"""A Julia function as a node of torch's graph. Julia's side is `autodiff/pullback.jl`.

The node is always on the host, between copies from and to the device.
"""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch.utils import _pytree

from pybridge import _gate
from pybridge._autograd.fingerprint import Fingerprint
from pybridge._memory.trees import leaves, map_tensors


def differentiable(
    f: Callable[..., Any], pullback: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """Make the Julia function `f` a torch operation, which autograd can differentiate once.

    `f` takes arrays and plain values, and returns an array, a number, or a tuple of those.
    Tensors on a device are copied to the host for it, and its results are copied back.

    Args:
        f: A Julia function, as `seval` gives.
        pullback: ``pullback(dy, args...)`` gives a tuple with one gradient for each argument, or
            ``nothing`` where there is none. If it is left out, the pullback comes from Zygote or
            from a ChainRulesCore ``rrule``, whichever Julia has loaded.
    """
    return JuliaOperation(f, pullback)


class JuliaOperation:
    def __init__(self, f: Callable[..., Any], pullback: Callable[..., Any] | None) -> None:
        for name, given in (("f", f), ("pullback", f if pullback is None else pullback)):
            if not callable(given):
                raise TypeError(
                    f"{name} must be a Julia function, not a {type(given).__name__}. "
                    "Make one with pybridge.seval."
                )
        self._forward = _gate.request("forward_for_torch", f, pullback)

    def __call__(self, *args: Any) -> Any:
        for arg in args:
            inside = [] if isinstance(arg, torch.Tensor) else leaves(arg)
            if any(getattr(leaf, "requires_grad", False) for leaf in inside):
                raise TypeError(
                    f"a tensor inside a {type(arg).__name__} would get no gradient. "
                    "Pass each tensor as an argument of its own."
                )
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        device = next((t.device for t in tensors if not t.is_cpu), torch.device("cpu"))
        recording = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        on_host = [arg.cpu() if isinstance(arg, torch.Tensor) else arg for arg in args]
        result = _forward(self._forward, recording, *on_host)
        return _pytree.tree_map(lambda tensor: tensor.to(device), result)


def _owned(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """Julia may have returned an argument, or a buffer that it will write again."""
    return None if tensor is None else tensor.clone()


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, recording: bool, *args: Any) -> Any:
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        # Each container is rebuilt, so that what is put in it later does not reach the pullback.
        ctx.constants = {
            i: map_tensors(a, lambda tensor: tensor) if recording else a
            for i, a in enumerate(args)
            if not isinstance(a, torch.Tensor)
        }
        ctx.fingerprint = Fingerprint(_arrays(args) if recording else ())
        result, ctx.pullback = forward(recording, *args)
        ctx.save_for_backward(*tensors)
        return _pytree.tree_map(_owned, result)

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor) -> Any:
        args = list(ctx.saved_tensors)
        for position, constant in ctx.constants.items():
            args.insert(position, constant)
        ctx.fingerprint.check(_arrays(args))
        gradients = _backward(ctx.pullback, ctx.needs_input_grad[2:], *seeds, *args)
        for array in ctx.fingerprint.changed(_arrays(args)):
            _report_write(array)
        return None, None, *gradients


def _arrays(args: Iterable[Any]) -> list[Any]:
    """All that Julia borrows, of any library and in any container."""
    return [x for x in leaves(list(args)) if hasattr(x, "__dlpack__") and not isinstance(x, type)]


def _report_write(array: Any) -> None:
    """The pullback has written to an argument, which is harmless only if nothing needs it again."""
    if not isinstance(array, torch.Tensor):
        return
    base = array if array._base is None else array._base
    if base.is_leaf and base.requires_grad:
        raise RuntimeError(
            "the pullback wrote to an argument that is a weight. Return a new array, and leave "
            "the arguments as they are."
        )
    torch.autograd.graph.increment_version(array)  # so that a node that saved it raises an error


class _Backward(torch.autograd.Function):
    """A node of its own, so that a second derivative is an error instead of zero."""

    @staticmethod
    def forward(ctx: Any, pullback: Any, wanted: tuple[bool, ...], *values: Any) -> Any:
        seeds, args = values[: -len(wanted)], values[-len(wanted) :]
        # Copies: a seed is often expanded, and other nodes may share it.
        dense = tuple(seed.clone(memory_format=torch.contiguous_format) for seed in seeds)
        gradients = pullback(dense, wanted, *args)
        return tuple(
            (torch.zeros_like(arg) if gradient is None else gradient.clone()) if needed else None
            for gradient, arg, needed in zip(gradients, args, wanted, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor) -> NoReturn:
        raise RuntimeError(
            "a function from pybridge.differentiable has only a first derivative. "
            "For a second, write that part of the loss in torch."
        )


_forward: Callable[..., Any] = _Forward.apply
_backward: Callable[..., Any] = _Backward.apply
