"""What an autograd graph keeps for its backward pass."""

import functools
from collections.abc import Iterator
from typing import Any

from pybridge import _torch_private as private
from pybridge._report.edges import instance_dict


@functools.cache
def _saved_names(node_type: type) -> tuple[str, ...]:
    # The raw form, because reading `_saved_*` would run hooks and recompute checkpoints.
    return tuple(name for name in dir(node_type) if name.startswith(private.SAVED_PREFIX))


def nodes_of(tensor: Any) -> list[Any]:
    # A view holds its base, whose graph is not the view's own if it was made under no_grad.
    return [
        node for node in (tensor.grad_fn, getattr(private.base(tensor), "grad_fn", None)) if node
    ]


def in_saved(saved: Any) -> tuple[Any, Any]:
    """The tensor, or what a hook packed it into; and that hook, which has a checkpoint's inputs."""
    return getattr(saved, "data", None), getattr(saved, "unpack_hook", None)


def kept_below(root: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """What the nodes below `root` hold, skipping those in `seen` and adding the rest to it.

    `seen` holds the nodes, since a node's Python object lasts only while something refers to it.
    """
    pending = [root]
    while pending:
        node = pending.pop()
        if node is None or id(node) in seen:
            continue
        seen[id(node)] = node
        node_type: Any = type(node)
        for name in _saved_names(node_type):
            try:
                saved = getattr(node, name)
            except RuntimeError:  # freed by a backward pass
                continue
            for entry in saved if isinstance(saved, tuple) else (saved,):
                yield from in_saved(entry)
        if node_type.__name__ == "AccumulateGrad":
            yield node.variable
        elif instance_dict(node):
            yield node  # a custom Function's context
        pending += [child for child, _ in node.next_functions]
