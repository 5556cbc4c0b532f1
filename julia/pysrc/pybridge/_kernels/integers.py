"""Julia's operations on integers, and the checks by which Julia would throw.

torch has hardly any kernels for unsigned types wider than a byte, so those are computed as the
signed type of the same bits.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from pybridge._kernels.narrowing import Line

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def _signed(x: Tensor) -> Tensor:
    return x.view(_SIGNED[x.dtype]) if x.dtype in _SIGNED else x


def _flipped(x: Tensor) -> Tensor:
    """With its top bit flipped, an unsigned number sorts rightly as a signed one."""
    return _signed(x) ^ torch.iinfo(_SIGNED.get(x.dtype, x.dtype)).min


def _on_bits(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def on_bits(*args: Tensor) -> Tensor:
        result = function(*map(_signed, args))
        return result if result.dtype == torch.bool else result.view(args[-1].dtype)

    return on_bits


def _below(a: Tensor, b: Tensor) -> Tensor:
    return _flipped(a) < _flipped(b)


_SAME = "add sub mul neg eq where bitwise_and bitwise_or bitwise_xor bitwise_not"

OF_WIDE_UNSIGNED: dict[str, Callable[..., Tensor]] = {
    **{name: _on_bits(getattr(torch, name)) for name in _SAME.split()},
    "lt": _below,
    "le": lambda a, b: ~_below(b, a),
    "maximum": lambda a, b: OF_WIDE_UNSIGNED["where"](_below(a, b), b, a),
    "minimum": lambda a, b: OF_WIDE_UNSIGNED["where"](_below(a, b), a, b),
    "abs": lambda a: a,
    "sign": lambda a: (_signed(a) != 0).to(a.dtype),
}


def _shift_left(x: Tensor, count: Tensor) -> Tensor:
    bits, signed = 8 * x.itemsize, _signed(x)
    shifted = signed << count.clamp(0, bits - 1).to(signed.dtype)
    return torch.where(count < bits, shifted, 0).view(x.dtype)


def _shift_right(x: Tensor, count: Tensor) -> Tensor:
    """Of a signed number, whose sign comes in."""
    return x >> count.clamp(0, 8 * x.itemsize - 1).to(x.dtype)


def _shift_in_zeros(x: Tensor, count: Tensor) -> Tensor:
    bits, signed = 8 * x.itemsize, _signed(x)
    kept = ~_shift_left(~torch.zeros_like(signed), bits - count)
    return torch.where(count < bits, _shift_right(signed, count) & kept, 0).view(x.dtype)


def _cannot_divide(a: Tensor, b: Tensor, _result: Tensor | None = None) -> Tensor:
    return (b == 0) | ((b == -1) & (a == torch.iinfo(a.dtype).min))


def _quotient(a: Tensor, b: Tensor) -> Tensor:
    """Of two int64. A division by 0 would end the process."""
    return torch.div(a, torch.where(_cannot_divide(a, b), 1, b), rounding_mode="trunc")


def _is_inexact(x: Tensor, result: Tensor) -> Tensor:
    if not x.is_floating_point():
        is_lost = _signed(result.to(x.dtype)) != _signed(x)
        return is_lost | (_is_negative(x) != _is_negative(result))
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if result.dtype == torch.bool:
        return (x != 0) & (x != 1)
    info = torch.iinfo(result.dtype)
    return ~((x >= float(info.min)) & (x < float(info.max + 1)) & (x == x.trunc()))


def _is_negative(x: Tensor) -> Tensor:
    return x < 0 if x.dtype.is_signed else torch.zeros_like(x, dtype=torch.bool)


OF_INTEGERS: dict[str, Callable[..., Tensor]] = {
    "shift_left": _shift_left,
    "shift_right": _shift_right,
    "shift_in_zeros": _shift_in_zeros,
    "quotient": _quotient,
    "is_inexact": _is_inexact,
    "cannot_divide": _cannot_divide,
}

# Each takes the operation's arguments and its result.
_CHECKS = {"convert": "is_inexact", "quotient": "cannot_divide"}

FAULT = (
    "a broadcast converted a NaN, a fraction or a number out of range to an integer, or divided an "
    "integer by 0, where Julia throws an InexactError or a DivideError. What it wrote is wrong. "
    "Clamp the value, and guard against 0 / 0."
)


def checked(lines: list[Line]) -> list[Line]:
    """The same program, with a ``fault`` line for each result on whose way Julia would throw.

    A kernel computes both sides of a branch, and only the side that is taken counts.
    """
    if _CHECKS.keys().isdisjoint(x.op for x in lines):
        return lines
    result = [x for x in lines if x.op not in ("store", "give")]
    ends, faults = lines[len(result) :], dict[int, int]()

    def add(op: str, *args: int) -> int:
        result.append(Line(op, "bool", args))
        return len(result) - 1

    for number, line in enumerate(result.copy()):
        found = [faults[n] for n in line.reads() if n in faults]
        if line.op == "where":
            test, yes, no = line.args
            found = [faults[test]] if test in faults else []
            found += [add("logical_and", test, faults[yes])] if yes in faults else []
            found += [add("gt", faults[no], test)] if no in faults else []
        elif line.op in _CHECKS:
            found.append(add(_CHECKS[line.op], *line.args, number))
        for fault in found:
            faults[number] = add("logical_or", faults[number], fault) if number in faults else fault
    reached = {faults[n] for line in ends for n in line.reads() if n in faults}
    return result + [Line("fault", "-", (n,)) for n in sorted(reached)] + ends
