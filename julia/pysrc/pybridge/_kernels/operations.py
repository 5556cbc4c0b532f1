"""A traced program as a Python function of torch's operations, each with Julia's meaning."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pybridge._kernels import compact
from pybridge._kernels.integers import OF_INTEGERS, OF_WIDE_UNSIGNED
from pybridge._kernels.narrowing import Line


def _maximum(a: Tensor, b: Tensor) -> Tensor:
    """In Julia 0.0 is above -0.0, and in torch either may win."""
    return torch.where((a == 0) & (b == 0), a + b, torch.maximum(a, b))


def _minimum(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a == 0) & (b == 0), -(-a - b), torch.minimum(a, b))


def _rem(a: Tensor, b: Tensor) -> Tensor:
    """torch's is NaN where the quotient overflows, so multiples of `b` are taken out first."""
    factor = 2.0 ** int(0.78 * math.log2(torch.finfo(b.dtype).max))
    for multiple in (b * factor * factor, b * factor, b):
        a = torch.fmod(a, multiple)
    return a


def _mod(a: Tensor, b: Tensor) -> Tensor:
    """Inductor's goes through the quotient, which loses all the digits of a large `a`."""
    rest = _rem(a, b)
    wrapped = torch.where((rest > 0) != (b > 0), rest + b, rest)
    return torch.where(rest == 0, torch.copysign(rest, b), wrapped)


def _round_to_bfloat16(a: Tensor) -> Tensor:
    return a.to(torch.bfloat16).to(a.dtype)


# For floats, where torch has no function of that name and meaning.
_OF_FLOATS: dict[str, Callable[..., Tensor]] = {
    "maximum": _maximum,
    "minimum": _minimum,
    "fmod": _rem,
    "remainder": _mod,
    "round_to_bfloat16": _round_to_bfloat16,
}


def _add_up(target: Tensor, values: Tensor) -> Tensor:
    """Along the axes on which `target` has one element."""
    axes = [axis for axis, length in enumerate(target.shape) if length == 1]
    return target + (values.sum(axes, keepdim=True) if axes else values)


_OF_ANY_TYPE: dict[str, Callable[..., Any]] = {
    **OF_INTEGERS,
    "add_up": _add_up,
    "from_weights": compact.from_weights,
    "to_weights": compact.to_weights,
    "from_blocks": compact.from_blocks,
    "to_blocks": compact.to_blocks,
    "main_part": lambda parts: parts[0],
    "extra_part": lambda parts: parts[1],
}


def _function(op: str, dtype: str) -> Callable[..., Any]:
    """`dtype` is that of its last argument."""
    own = OF_WIDE_UNSIGNED if dtype in ("uint16", "uint32", "uint64") else {}
    table = (_OF_FLOATS if "float" in dtype else own) | _OF_ANY_TYPE
    return table.get(op) or getattr(torch, op)


# Inductor writes these as formulas, such as exp(x) - 1, that are wrong for tiny or huge values.
NEVER_FUSED = {"expm1", "acosh", "atanh"}

_CONVERSIONS = {"cast": "to", "convert": "to", "reinterpret": "view"}


def _opaque(value: Tensor, true: Tensor) -> Tensor:
    """`value`, in a form that Inductor cannot see through, as it can through a `clone`."""
    where = _function("where", str(value.dtype).removeprefix("torch."))
    chosen: Tensor = where(true, value, torch.zeros((), dtype=value.dtype, device=value.device))
    return chosen


def _may_be_an_operand(lines: list[Line], number: int) -> bool:
    """Whether a value comes from an operand by functions of one argument, which may do nothing."""
    op, _, args = lines[number]
    if op in ("load", "scalar"):
        return op == "load"
    return len(args) == 1 and _may_be_an_operand(lines, args[0])


def function_of(lines: list[Line], *, is_fused: bool) -> Callable[..., Any]:
    """``f(operands, scalars)``. It computes all its values, and then stores them.

    If it has a ``fault`` line, it takes one scalar more, a flag that it sets. One that `is_fused`
    takes yet another, which is true. With it, two of Inductor's short cuts
    are barred. It would store an operand itself in place of a copy, though an earlier store had
    overwritten it. And it would join two casts into one, and skip the rounding between them.
    """
    graph = torch.fx.Graph()  # whose code drops each value after its last use
    inputs = {"load": graph.placeholder("operands"), "scalar": graph.placeholder("scalars")}

    def item(kind: str, position: int) -> torch.fx.Node:
        return graph.call_method("__getitem__", (inputs[kind], position))

    def opaque(value: torch.fx.Node) -> torch.fx.Node:
        return graph.call_function(_opaque, (value, item("scalar", -1)))

    values: list[torch.fx.Node] = []
    stores, result = [], None
    many = sum(line.op == "store" for line in lines) > 1
    for op, dtype, args in lines:
        if op == "store":
            value = values[args[1]]
            if many and _may_be_an_operand(lines, args[1]):
                value = opaque(value) if is_fused else graph.call_method("clone", (value,))
            stores.append((args[0], value))
            continue
        if op == "give":
            result = values[args[0]]
            continue
        if op == "fault":
            is_any = graph.call_method("any", (values[args[0]],))
            graph.call_method("logical_or_", (item("scalar", -1 - is_fused), is_any))
            continue
        if op == "scalar":
            value = item(op, args[0])
        elif op == "load":
            value = graph.call_method("to", (item(op, args[0]), getattr(torch, dtype)))
        elif op in _CONVERSIONS:
            value = values[args[0]]
            if is_fused and lines[args[0]].op in _CONVERSIONS:
                value = opaque(value)
            value = graph.call_method(_CONVERSIONS[op], (value, getattr(torch, dtype)))
        else:
            function = _function(op, lines[args[-1]].dtype)
            value = graph.call_function(function, tuple(values[i] for i in args))
        values.append(value)
    for position, value in stores:
        graph.call_method("copy_", (item("load", position), value))
    graph.output(result)
    return torch.fx.GraphModule(torch.nn.Module(), graph).forward
