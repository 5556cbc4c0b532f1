"""A traced program as a Python function of torch's operations, each with Julia's meaning."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _maximum(a: Tensor, b: Tensor) -> Tensor:
    """In Julia 0.0 is above -0.0, and in torch either may win."""
    return torch.where((a == 0) & (b == 0), a + b, torch.maximum(a, b))


def _minimum(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a == 0) & (b == 0), -(-a - b), torch.minimum(a, b))


def _round_to_bfloat16(a: Tensor) -> Tensor:
    return a.to(torch.bfloat16).to(a.dtype)


# For floats, where torch has no function of that name and meaning.
_OF_FLOATS: dict[str, Callable[..., Tensor]] = {
    "maximum": _maximum,
    "minimum": _minimum,
    "round_to_bfloat16": _round_to_bfloat16,
}


def _detached(value: Tensor, true: Tensor) -> Tensor:
    """`value`, computed anew. Inductor removes a `clone`, but cannot know that `true` is true."""
    return torch.where(true, value, torch.zeros((), dtype=value.dtype, device=value.device))


def function_of(lines: list[list[str]], *, is_fused: bool) -> Callable[..., Any]:
    """``f(operands, scalars)``. One that `is_fused` takes a last scalar more, which is true.

    All values are computed before any is stored. So a value may not be an operand's own memory,
    which an earlier store could overwrite. torch.fx drops each value after its last use.
    """
    graph = torch.fx.Graph()
    inputs = {"load": graph.placeholder("operands"), "scalar": graph.placeholder("scalars")}

    def item(kind: str, position: int) -> torch.fx.Node:
        return graph.call_method("__getitem__", (inputs[kind], position))

    values: list[torch.fx.Node] = []
    stores, result = [], None
    many = sum(line[0] == "store" for line in lines) > 1
    for op, dtype, *words in lines:
        args = [int(word) for word in words]
        if op == "store":
            value = values[args[1]]
            if many and is_fused:  # where any value may be simplified to an operand
                value = graph.call_function(_detached, (value, item("scalar", -1)))
            elif many and lines[args[1]][0] in ("load", "real", "imag"):
                value = graph.call_method("clone", (value,))
            stores.append((args[0], value))
        elif op == "give":
            result = values[args[0]]
        elif op == "scalar":
            values.append(item(op, args[0]))
        elif op in ("load", "cast"):
            value = values[args[0]] if op == "cast" else item(op, args[0])
            values.append(graph.call_method("to", (value, getattr(torch, dtype))))
        else:
            function = ("float" in dtype and _OF_FLOATS.get(op)) or getattr(torch, op)
            values.append(graph.call_function(function, tuple(values[i] for i in args)))
    for position, value in stores:
        graph.call_method("copy_", (item("load", position), value))
    graph.output(result)
    return torch.fx.GraphModule(torch.nn.Module(), graph).forward
