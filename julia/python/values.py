"""The conversions of plain values that are simpler to write in Python."""

import collections
import copy
import functools
import numbers
import pkgutil
import sys
from typing import Any


@functools.cache
def named_tuple_class(*names: str) -> type | None:
    """The class for a Julia NamedTuple, or None if Python does not allow those names."""
    try:
        plain = collections.namedtuple("NamedTuple", names)  # type: ignore[misc]
    except ValueError:
        return None
    methods = {"__reduce__": _reduce, "__copy__": _copy, "__deepcopy__": _deepcopy}
    return type("NamedTuple", (plain,), {"__slots__": (), **methods})


def _reduce(self: Any) -> tuple[Any, ...]:
    """The class has no name by which pickle could find it."""
    return pkgutil.resolve_name("pybridge._pickles:named_tuple"), (self._fields, tuple(self))


# Copies would otherwise go through `_reduce`, and need the Python half.


def _copy(self: Any) -> Any:
    return self


def _deepcopy(self: Any, memo: dict[int, Any]) -> Any:
    return self._make(copy.deepcopy(item, memo) for item in self)


def unbox_numpy_scalar(value: Any) -> Any:
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, (numpy.number, numpy.bool_)):
        return value.item()
    return value


def number(value: Any) -> int | float | complex:
    """The built-in number that `value`, which may be a one-element tensor, stands for."""
    from _pybridge_exceptions import Refusal, refuse_masked  # absent where Julia is not running

    refuse_masked(value)
    plain = value.item() if hasattr(value, "item") else value
    if isinstance(plain, (int, float, complex)):
        return plain
    if isinstance(plain, numbers.Real):
        return float(plain)
    raise Refusal(f"a Python {type(value).__name__} is not a number. Convert it in Python first.")
