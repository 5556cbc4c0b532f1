"""The conversions of plain values that are simpler to write in Python."""

import collections
import functools
import numbers
import pkgutil
import sys
from typing import Any

from pybridge._exchange.exceptions import Refusal, refuse_masked


@functools.cache
def named_tuple_class(*names: str) -> type | None:
    """The class for a Julia NamedTuple, or None if Python does not allow those names."""
    try:
        plain = collections.namedtuple("NamedTuple", names)  # type: ignore[misc]
    except ValueError:
        return None
    return type("NamedTuple", (plain,), {"__slots__": (), "__reduce__": _reduce})


def _reduce(self: Any) -> tuple[Any, ...]:
    """The class has no name by which pickle could find it."""
    return pkgutil.resolve_name("pybridge._pickles:named_tuple"), (self._fields, tuple(self))


def unbox_numpy_scalar(value: Any) -> tuple[str, int | float | complex] | None:
    """The name of its type and its exact value, if it is a NumPy number that Julia can hold."""
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, numpy.generic) or value.dtype.kind not in "biufc":
        return None
    plain = value.item()  # which leaves a longdouble as it is
    return (value.dtype.name, plain) if isinstance(plain, (int, float, complex)) else None


def number(value: Any) -> int | float | complex:
    """The built-in number that `value`, which may be a one-element tensor, stands for."""
    refuse_masked(value)
    plain = value.item() if hasattr(value, "item") else value
    if isinstance(plain, (int, float, complex)):
        return plain
    if isinstance(plain, numbers.Real):
        return float(plain)
    raise Refusal(f"a Python {type(value).__name__} is not a number. Convert it in Python first.")
