"""Gradients across the border: Julia inside torch's autograd, and torch inside Julia's AD."""

from collections.abc import Callable
from typing import Any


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
    from pybridge._autograd.julia_operation import JuliaOperation  # here, since it imports torch

    return JuliaOperation(f, pullback)


def new_runner(f: Any) -> Any:
    from pybridge._autograd.tape import Runner

    return Runner(f)
