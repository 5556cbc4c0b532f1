"""Switching on the tracing of handles, which Julia does."""

from pybridge import _runtime


def trace(enabled: bool = True) -> None:
    """Record the lines where each handle is made and released. ``PYBRIDGE_TRACE=1`` does too.

    The report and ``ReleasedError`` then name them. It slows each exchange. It starts no Julia.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"trace takes True or False, not {enabled!r}.")
    _runtime.join_running_julia()
    if _runtime.is_connected():
        _runtime.request("trace", enabled)
    else:
        _runtime.after_start.append(lambda: _runtime.request("trace", enabled))
