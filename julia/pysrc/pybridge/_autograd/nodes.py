"""Walking torch's autograd graph."""

from collections.abc import Iterable
from typing import Any

import torch


def nodes_below(tensors: Iterable[torch.Tensor]) -> set[Any]:
    return nodes_from(tensor.grad_fn for tensor in tensors)


def nodes_from(nodes: Iterable[Any]) -> set[Any]:
    found: set[Any] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node is not None and node not in found:
            found.add(node)
            pending += [child for child, _ in node.next_functions]
    return found
