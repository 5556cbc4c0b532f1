"""Python's spelling of Julia's scopes, ledger and tracing."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Self, TypeVar

from pybridge import _gate
from pybridge._calls import JuliaValue
from pybridge._governor.pressure import checks_automatically, maybe_reclaim
from pybridge._memory.trees import leaves

T = TypeVar("T")

_LEDGER_FIELDS = "borrowed borrowed_bytes lent lent_bytes minor_collections full_collections"

_open: dict[object, int] = {}  # the open scopes, outermost first, and their threads
_scope_of: "weakref.WeakKeyDictionary[Any, object]" = weakref.WeakKeyDictionary()


class Scoped:
    """A Python object that keeps an autograd graph, and so is held as Julia's handles are."""

    _held: Any  # what has the graph, and a `release` method

    def _in_scope(self) -> Self:
        ours = [key for key, thread in list(_open.items()) if thread == threading.get_ident()]
        if ours:
            _scope_of[self._held] = ours[-1]
        return self


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """Release the handles and ``Object``s that Julia makes inside the block, on errors too.

    That covers those which outlive a single call: the ones that `seval` and `include` make, and
    the ones inside an opaque result. It also releases each `Operator` made there. `keep` exempts
    them. Tensors in Python stay valid.

    When the block ends, `maybe_reclaim` runs. A scope does not start Julia.
    """
    opened: list[Any] = []

    def open_scope() -> None:
        opened.append(_gate.request("open_scope"))

    def close_scope() -> None:
        _gate.after_start.pop(open_scope, None)
        _open.pop(open_scope, None)
        for held in (
            [x for x, key in list(_scope_of.items()) if key is open_scope] if _scope_of else ()
        ):
            del _scope_of[held]
            held.release()
        if opened and _gate.can_enter():
            _gate.request("close_scope", opened[0])

    try:
        _open[open_scope] = threading.get_ident()
        if _gate.is_connected():
            open_scope()
        else:
            _gate.after_start[open_scope] = threading.get_ident()
        yield
    finally:
        try:
            close_scope()
        except KeyboardInterrupt:
            close_scope()  # closing twice is harmless
            raise
        if checks_automatically():
            maybe_reclaim()


def keep(x: T) -> T:
    """Take the handles and ``Object``s inside the Julia value `x` out of their scopes.

    Returns `x`. An `Operator` is kept likewise. Python's other objects need no keeping.
    """
    for value in leaves(x):
        if isinstance(value, Scoped):
            _scope_of.pop(value._held, None)
    if _gate.is_connected():
        _gate.request("keep_for_python", tuple(v for v in leaves(x) if isinstance(v, JuliaValue)))
    return x


def stats() -> dict[str, int]:
    """Count what each language holds of the other's. It is all zeros until Julia has started.

    ``borrowed`` and ``borrowed_bytes`` count the tensors that Julia holds, and ``lent`` and
    ``lent_bytes`` the Julia arrays that Python holds. ``minor_collections`` and
    ``full_collections`` count the Julia collections that pybridge has asked for.
    """
    _gate.join_running_julia()
    if not _gate.is_connected():
        return dict.fromkeys(_LEDGER_FIELDS.split(), 0)
    return dict(_gate.request("stats")._asdict())


def trace(enabled: bool = True) -> None:
    """Record the lines where each handle is made and released, as ``PYBRIDGE_TRACE=1`` does.

    The report and ``ReleasedError`` then name them. It slows each exchange, and does not start
    Julia.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"trace takes True or False, not {enabled!r}.")
    _gate.join_running_julia()
    if _gate.is_connected():
        _gate.request("trace!", enabled)
    else:
        _gate.after_start[lambda: _gate.request("trace!", enabled)] = None
