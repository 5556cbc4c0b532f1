"""Recognising an allocation failure, trying once more, and saying what holds the memory."""

import sys
from collections.abc import Callable
from typing import TypeVar

from pybridge._errors import JuliaError
from pybridge._governor import readings
from pybridge._governor.budget import format_bytes
from pybridge._governor.limits import host_limit
from pybridge._governor.pressure import reclaim
from pybridge._report.report import report

T = TypeVar("T")

# Most of torch's failures are plain RuntimeErrors, known only by their text.
_PHRASES = (
    "can't allocate memory",
    "not enough memory",
    "out of memory",
    "std::bad_alloc",
    "_STATUS_ALLOC_FAILED",
    "_ALLOCATION_FAILED",  # cuDNN 9 and cuRAND
)
_JULIA_TYPES = ("OutOfMemoryError", "OutOfGPUMemoryError", "MemoryExhaustedError")
_HEADING = "Memory ran out again after reclaim()."


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, JuliaError):
        return error.type in _JULIA_TYPES
    juliacall = sys.modules.get("juliacall")
    if isinstance(error, getattr(juliacall, "JuliaError", ())):
        return str(error).startswith(_JULIA_TYPES)
    torch = readings.loaded_torch()
    if isinstance(error, (MemoryError, torch.OutOfMemoryError if torch else ())):
        return True
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _PHRASES)


def retry_on_oom(f: Callable[[], T]) -> T:
    """Return ``f()``. If that runs out of memory, `reclaim` and call it once more.

    `f` must be safe to repeat. If it fails again, its error also says what holds the memory.
    """
    if not callable(f):
        raise TypeError(f"retry_on_oom takes a function, not a {type(f).__name__}. Use a lambda.")
    try:
        return f()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    return after_reclaiming(f)


def after_reclaiming(f: Callable[[], T]) -> T:
    """Call this outside the `except` block, whose traceback holds the failed frames' tensors."""
    reclaim()
    try:
        return f()
    except Exception as error:
        if is_out_of_memory(error):
            _explain(error)
        raise


def _explain(error: Exception) -> None:
    if _HEADING in "".join([str(error), *getattr(error, "__notes__", ())]):
        return
    if type(error).__str__ is BaseException.__str__:
        error.args = (f"{error}\n{holders()}".strip(),)
    else:
        error.add_note(holders())


def holders() -> str:
    """What holds the memory now."""
    capacity, room = host_limit()
    try:
        table = str(report())
    except MemoryError:
        table = "(Too little memory is left to find the holders.)"
    return (
        f"{_HEADING} The host has {format_bytes(room)} left of {format_bytes(capacity)}. "
        f"What holds it:\n{table}\nFree what is no longer needed, or use a smaller batch."
    )
