"""What an autograd graph keeps for its backward pass, and what its nodes take themselves."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

from pybridge import _torch_private as private
from pybridge._report.edges import class_attribute

# The least that malloc gets back for a node, and for each tensor that it has room to save.
_NODE_BYTES, _SAVED_BYTES = 500, 80


def is_node(kind: type) -> bool:
    """torch's nodes have no common base class."""
    return inspect.isgetsetdescriptor(class_attribute(kind, "next_functions"))


@functools.cache
def _saved_names(node_type: type) -> tuple[str, ...]:
    # The raw form, because reading `_saved_*` would run hooks and recompute checkpoints.
    return tuple(name for name in dir(node_type) if name.startswith(private.SAVED_PREFIX))


def node_bytes(node_type: type) -> int:
    return _NODE_BYTES + _SAVED_BYTES * len(_saved_names(node_type))


def in_saved(saved: Any) -> tuple[Any, Any]:
    """The tensor, or what a hook packed it into; and that hook, which has a checkpoint's inputs."""
    return getattr(saved, "data", None), getattr(saved, "unpack_hook", None)


def kept_by(node: Any) -> Iterator[Any]:
    """What a node has saved, or the leaf whose gradient it accumulates."""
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
