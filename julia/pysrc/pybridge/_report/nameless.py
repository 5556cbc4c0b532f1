"""Naming the holders of what no variable reaches, in either language."""

import collections
import types
from typing import Any

from pybridge import _torch_private as private
from pybridge._report.graph import is_node
from pybridge._report.julia import Julia
from pybridge._report.owners import GRADIENT, UNCOLLECTED
from pybridge._report.walk import Root, Walk


def _from_outside(torch: Any, julia: Julia, value: Any, references: int) -> Root:
    """The likeliest holder of an object that neither language's variables reach."""
    kind = type(value)
    if issubclass(kind, torch.autograd.function.BackwardCFunction):
        return Root(f"the ctx of {kind.__name__.removesuffix('Backward')}", value, "context")
    is_table = kind in (dict, collections.OrderedDict) and value
    if is_table and all(type(key) is int and callable(x) for key, x in value.items()):
        return Root("a hook on a grad_fn", value, "node hook")
    is_leaf = issubclass(kind, torch.Tensor) and value.is_leaf
    if is_leaf and value.grad is not None and value.grad.grad_fn is not None:
        return Root(GRADIENT, value, "gradient")
    count = private.tensor_users if issubclass(kind, torch.Tensor) else None
    in_torch = count is not None and count(value) > 1  # which takes one
    if julia.has_wrappers and references > in_torch:
        return Root(UNCOLLECTED, value, "uncollected")
    return Root("a reference from outside Python", value, "outside")


def _is_held_by_what_was_seen(value: Any, walk: Walk) -> bool:
    """A running function's variable, or a checkpoint's packing hook, which its graph hides."""
    if type(value) is types.FunctionType:
        return any(map(walk.has_seen, value.__closure__ or ()))
    return type(value) is types.CellType


def visit_nameless(
    walk: Walk, torch: Any, julia: Julia, strays: dict[int, Any], outside: dict[int, int]
) -> None:
    """`outside` counts the references to each of the `strays` that the heap does not explain."""
    # torch keeps the Python object of a storage or a node, so that says nothing of who holds it.
    kinds = set(map(type, strays.values()))
    context = torch.autograd.function.BackwardCFunction
    mute = {torch.UntypedStorage, *(x for x in kinds if is_node(x) and not issubclass(x, context))}
    left = {key: x for key, x in strays.items() if not walk.has_seen(x) and type(x) not in mute}
    tensors = [x for x in left.values() if issubclass(type(x), torch.Tensor)]
    # What a graph keeps seems to be held from outside, so whoever holds the graph goes first.
    in_graphs = walk.kept_by_graphs_of(tensors) if tensors else set()
    for keys in (left.keys() - in_graphs, left.keys() & in_graphs):
        roots = [
            _from_outside(torch, julia, left[key], outside[key])
            for key in keys & outside.keys()
            if not _is_held_by_what_was_seen(left[key], walk)
        ]
        for batch in (
            [root for root in roots if root.kind != "outside"],
            [root for root in roots if root.kind == "outside"],
            [Root("unreachable cycles", left[key], "garbage") for key in keys],
        ):
            walk.visit((root for root in batch if not walk.has_seen(root.value)), strays)
            walk.visit_graphs()
