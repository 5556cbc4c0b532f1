"""Keeping a kernel in Float32, where only a Float64 number such as a rate would widen it.

Julia writes ``promote`` where arithmetic has widened a Float32 value of itself, and ``assign``
where a Float64 result is stored in a Float32 array. If only plain arithmetic and numbers lie
between the two, all of it is done in Float32, as torch does with Python's numbers. Anything else
there, such as ``Float64(x)``, a Float64 array or ``log``, leaves the whole expression as it is. So
does a value that is used twice, as when a rule stores a sum and then what its rounding lost.
"""

import collections
from typing import NamedTuple

import torch

_PLAIN = {"add", "sub", "mul", "div", "neg", "abs", "sqrt", "maximum", "minimum", "where"}
_SMALLEST, _LARGEST = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


class Line(NamedTuple):
    """``operation dtype arguments...``, where an argument is an earlier line's number.

    ``load`` and ``scalar`` take an input's number instead, and ``store`` an operand's and a line's.
    """

    op: str
    dtype: str
    args: tuple[int, ...]

    def reads(self) -> tuple[int, ...]:
        return () if self.op in ("load", "scalar") else self.args[self.op == "store" :]


def parse(text: str) -> list[Line]:
    words = map(str.split, text.splitlines())
    return [Line(op, dtype, tuple(map(int, args))) for op, dtype, *args in words]


def beyond_float32(scalars: list[object]) -> tuple[int, ...]:
    """The numbers of those that would lose digits in it, or overflow."""
    return tuple(
        number
        for number, value in enumerate(scalars)
        if type(value) is float and value and not _SMALLEST <= abs(value) <= _LARGEST
    )


def narrowed(lines: list[Line], beyond: tuple[int, ...]) -> list[Line]:
    """The same program, with no ``promote`` or ``assign``, and no line that nothing reads."""
    readers = collections.Counter(n for x in lines if x.op != "store" for n in set(x.reads()))
    fits: list[bool] = []
    for number, line in enumerate(lines):
        if line.op == "scalar":
            fits.append(line.args[0] not in beyond)
        elif line.op in _PLAIN and readers[number] <= 1:
            fits.append(all(fits[n] for n in line.args if lines[n].dtype == "float64"))
        else:
            fits.append(line.op == "promote")

    def sources(number: int, is_narrow: bool) -> list[tuple[int, bool]]:
        line = lines[number]
        if line.op == "assign":
            return [(line.args[0], fits[line.args[0]])]
        return [(n, is_narrow and lines[n].dtype == "float64") for n in line.reads()]

    # A Float64 line may be needed in both types, if it is also stored.
    needed = {(n, False) for n, line in enumerate(lines) if line.op in ("store", "give")}
    for number in reversed(range(len(lines))):
        for key in needed & {(number, False), (number, True)}:
            needed.update(sources(*key))

    result: list[Line] = []
    places: dict[tuple[int, bool], int] = {}
    for number, is_narrow in sorted(needed):
        line, found = lines[number], sources(number, is_narrow)
        args = (*line.args[: len(line.args) - len(found)], *map(places.__getitem__, found))
        op = "cast" if line.op in ("promote", "assign") else line.op
        if op == "cast" and (is_narrow or found[0][1]):
            places[number, is_narrow] = args[0]
        else:
            places[number, is_narrow] = len(result)
            result.append(Line(op, "float32" if is_narrow else line.dtype, args))
    return result
