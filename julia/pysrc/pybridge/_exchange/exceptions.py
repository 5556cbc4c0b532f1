"""Python's exceptions and stack, made ready for Julia to hold."""

import sys
import traceback
from builtins import KeyboardInterrupt as KeyboardInterrupt


class Refusal(Exception):
    """Julia throws this as an ExchangeError."""


def refuse_masked(value: object) -> None:
    masks = sys.modules.get("numpy.ma")
    if masks and isinstance(value, masks.MaskedArray) and masks.is_masked(value):
        raise Refusal(
            "a masked array cannot cross, since its hidden values would count as data. "
            "Pass `a.filled(value)` or `a.compressed()`, or `a.data` and `a.mask` apart."
        )


def describe(error: BaseException) -> tuple[str, str, str]:
    """The type name, message and stack of `error`, whose frames then hold no locals."""
    try:
        message = str(error)
    except Exception:
        message = "(its __str__ failed)"
    # The innermost frames only, since a recursion describes its error again at each level.
    lines = traceback.format_exception(error, limit=-200) if error.__traceback__ else []
    stack = "".join(lines).rstrip()
    clear_frames(error)
    return type(error).__name__, _encodable(message), _encodable(stack)


def passed_through_julia(error: BaseException, stack: str) -> BaseException:
    note = f"It passed through Julia:\n{stack}"
    if stack and note not in getattr(error, "__notes__", ()):
        error.add_note(note)
    return error


def clear_frames(error: BaseException) -> None:
    pending = [error]
    seen = set()
    while pending:
        current = pending.pop()
        if id(current) in seen:
            continue
        seen.add(id(current))
        traceback.clear_frames(current.__traceback__)
        members = getattr(current, "exceptions", ())
        linked = [current.__cause__, current.__context__]
        linked += members if isinstance(members, tuple) else ()
        pending += [other for other in linked if isinstance(other, BaseException)]


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def caller() -> str | None:
    """The innermost running line outside the bridge."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(("pybridge.", "contextlib")):
            return f"{frame.f_code.co_filename}:{line}"
    return None
