"""A traced program as a Python function of torch's operations, each with Julia's meaning."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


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


def _rounding(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Rounds float32 to the nearest value of `dtype`, by adding a large number and taking it away.

    Inductor cannot vectorise a form that works on bits. Each product here is exact, so a GPU may
    join it to the sum that follows.
    """
    info = torch.finfo(dtype)
    shift, tiny = info.eps * 2**23, info.tiny
    overflow = info.max + 2 ** math.floor(math.log2(info.max)) * info.eps / 2

    def rounded(a: Tensor) -> Tensor:
        size = a.abs()
        small = torch.where(size > 1, a * 2.0**-32, a)  # or `large` could overflow
        large = small + small * shift
        normal = large - (large - small)
        normal = torch.where(size > 1, normal * 2.0**32, normal)
        nearest = torch.where(size < tiny, (a + 1.5 * tiny * shift) - 1.5 * tiny * shift, normal)
        nearest = torch.where(nearest == 0, a * 0.0, nearest)  # with its sign
        return torch.where(size >= overflow, a * math.inf, nearest)

    return rounded


_ROUNDINGS = {name: _rounding(getattr(torch, name)) for name in ("float16", "bfloat16")}

# For floats, where torch has no function of that name and meaning.
_OF_FLOATS: dict[str, Callable[..., Tensor]] = {
    "maximum": _maximum,
    "minimum": _minimum,
    "fmod": _rem,
    "remainder": _mod,
}

# Inductor writes these as formulas, such as exp(x) - 1, that are wrong for tiny or huge values.
NEVER_FUSED = {"expm1", "acosh", "atanh"}

_NEVER_ROUND = {"load", "scalar", "where", "neg", "abs", "maximum", "minimum"}


def _opaque(value: Tensor, true: Tensor) -> Tensor:
    """`value`, in a form that Inductor cannot see through, as it can through a `clone`."""
    return torch.where(true, value, torch.zeros((), dtype=value.dtype, device=value.device))


def _may_be_an_operand(lines: list[list[str]], number: int) -> bool:
    """Whether a value comes from an operand by functions of one argument, which may do nothing."""
    op, _, *args = lines[number]
    if op in ("load", "scalar"):
        return op == "load"
    return len(args) == 1 and _may_be_an_operand(lines, int(args[0]))


def function_of(lines: list[list[str]], *, is_fused: bool) -> Callable[..., Any]:
    """``f(operands, scalars)``. It computes all its values, and then stores them.

    One that `is_fused` takes one scalar more, which is true, and is proof against three of
    Inductor's short cuts:

    - It stores an operand itself in place of a copy, though an earlier store has overwritten it.
    - It joins two casts into one, which skips the rounding between them.
    - It computes in float32 where half precision is asked for. So that is done here too, with each
      rounding spelt out. Its option `emulate_precision_casts` misses some in torch 2.6.
    """
    graph = torch.fx.Graph()  # whose code drops each value after its last use
    inputs = {"load": graph.placeholder("operands"), "scalar": graph.placeholder("scalars")}

    def item(kind: str, position: int) -> torch.fx.Node:
        return graph.call_method("__getitem__", (inputs[kind], position))

    def opaque(value: torch.fx.Node) -> torch.fx.Node:
        return graph.call_function(_opaque, (value, item("scalar", -1)))

    def rounded(value: torch.fx.Node, dtype: str) -> torch.fx.Node:
        # Written into the graph. From a closure, each number would become an input of the kernel.
        proxy: Any = torch.fx.Proxy(value, torch.fx.proxy.GraphAppendingTracer(graph))
        result: Any = _ROUNDINGS[dtype](proxy)
        return result.node  # type: ignore[no-any-return]

    values: list[torch.fx.Node] = []
    stores, result = [], None
    many = sum(line[0] == "store" for line in lines) > 1
    for op, dtype, *words in lines:
        args = [int(word) for word in words]
        if op == "store":
            value = values[args[1]]
            if many and _may_be_an_operand(lines, args[1]):
                value = opaque(value) if is_fused else graph.call_method("clone", (value,))
            stores.append((args[0], value))
            continue
        if op == "give":
            result = values[args[0]]
            continue
        is_carried = is_fused and dtype in _ROUNDINGS  # in float32
        if op in (*inputs, "cast"):
            value = values[args[0]] if op == "cast" else item(op, args[0])
            if is_fused and op == "cast" and lines[args[0]][0] == "cast":
                value = opaque(value)
            if is_carried or op != "scalar":
                carried = torch.float32 if is_carried else getattr(torch, dtype)
                value = graph.call_method("to", (value, carried))
        elif op == "round_to_bfloat16":
            value = rounded(values[args[0]], "bfloat16")
        else:
            function = ("float" in dtype and _OF_FLOATS.get(op)) or getattr(torch, op)
            value = graph.call_function(function, tuple(values[i] for i in args))
        if is_carried and op not in _NEVER_ROUND:
            value = rounded(value, dtype)
        values.append(value)
    for position, value in stores:
        graph.call_method("copy_", (item("load", position), value))
    graph.output(result)
    return torch.fx.GraphModule(torch.nn.Module(), graph).forward
