"""Making a program read and write `Compact` operands itself, with no Float32 copy of them.

Each becomes two operands: its main part keeps its place, and its extra part goes at the end. If any
has blocks, every operand is viewed with a row for each block, so a scale broadcasts over its own.
"""

from collections.abc import Iterator
from typing import Any

import torch

from pybridge._kernels.compact import Compact
from pybridge._kernels.narrowing import Line

Operands = list[torch.Tensor]

# For each compact operand: its place, and the types of its two parts.
Codes = tuple[tuple[int, torch.dtype, torch.dtype], ...]


def codes_of(operands: list[Any]) -> Codes:
    return tuple(
        (i, x.main.dtype, x.extra.dtype) for i, x in enumerate(operands) if type(x) is Compact
    )


def coded(lines: list[Line], codes: Codes) -> list[Line]:
    """The program then takes the threshold as its last scalar."""
    count = 1 + max(x.args[0] for x in lines if x.op in ("load", "store"))
    result: list[Line] = []

    def add(op: str, dtype: Any, *args: int) -> int:
        result.append(Line(op, str(dtype).removeprefix("torch."), args))
        return len(result) - 1

    threshold, parts = add("scalar", "float32", -1), {}
    for other, (place, main, extra) in enumerate(codes, count):
        kind = "weights" if main.is_floating_point else "blocks"
        parts[place] = kind, other, add("load", main, place), add("load", extra, other)
    numbers, stores = list[int](), []  # the new number of each line with a value
    for op, dtype, args in lines:
        if op == "store":
            place, value = args[0], numbers[args[1]]
            if place in parts:
                kind, other, *loads = parts[place]
                pair = add(f"to_{kind}", "float32", value, *loads, threshold)
                value = add("main_part", "float32", pair)
                stores.append(Line(op, dtype, (other, add("extra_part", "float32", pair))))
            stores.append(Line(op, dtype, (place, value)))
        elif op == "load" and args[0] in parts:
            kind, _, *loads = parts[args[0]]
            numbers.append(add(f"from_{kind}", "float32", *loads))
        else:
            is_input = op in ("load", "scalar")
            numbers.append(add(op, dtype, *(args if is_input else (numbers[n] for n in args))))
    return result + stores


def is_direct(operands: list[Any]) -> bool:
    """Whether a program can go through them all in the order of their memory."""
    return all(
        x.layout is None and x.main.is_contiguous() if type(x) is Compact else x.stride() == (1,)
        for x in operands
    )


def spread(operands: list[Any]) -> Iterator[tuple[Operands, Operands | None]]:
    """Those of the `coded` program: for the whole blocks, and for a last one that is shorter.

    That one is a copy, and so comes with its originals. It is filled up with its last element,
    which changes no scale.
    """
    compact = [x for x in operands if type(x) is Compact]
    flat = [x.main.view(-1) if type(x) is Compact else x for x in operands]
    flat += (x.extra.view(-1) for x in compact)
    if not (block := max(x.block for x in compact)):
        yield flat, None
        return
    widths = [block] * len(operands) + [1 if x.block else block for x in compact]
    rows, rest = divmod(flat[0].numel(), block)
    if rows:
        yield [x.as_strided((rows, n), (n, 1)) for x, n in zip(flat, widths, strict=True)], None
    if rest:
        ends = [x[rows * n :][None] for x, n in zip(flat, widths, strict=True)]
        pairs = zip(ends, widths, strict=True)
        yield [torch.cat([x, x[:, -1:].expand(1, n - x.numel())], 1) for x, n in pairs], ends
