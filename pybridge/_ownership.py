"""Python's spelling of Julia's scopes and ledger."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

from pybridge import _runtime
from pybridge._calls import JuliaValue
from pybridge._governor.pressure import checks_automatically, maybe_reclaim

T = TypeVar("T")

_LEDGER_FIELDS = (
    "borrowed",
    "borrowed_bytes",
    "lent",
    "lent_bytes",
    "minor_collections",
    "full_collections",
)


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """Release the handles and ``Object``s that Julia makes inside the block, on errors too.

    That covers those which outlive a single call: the ones that `seval` and `include` make, and
    the ones inside an opaque result. `keep` exempts them. Tensors in Python stay valid.

    Then `maybe_reclaim` runs. Neither starts Julia.
    """
    opened: list[Any] = []

    def open_scope() -> None:
        opened.append(_runtime.request("open_scope"))

    def close_scope() -> None:
        if open_scope in _runtime.after_start:
            _runtime.after_start.remove(open_scope)
        if opened and _runtime.can_enter():
            _runtime.request("close_scope", opened[0])

    try:
        if _runtime.is_connected():
            open_scope()
        else:
            _runtime.after_start.append(open_scope)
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

    Returns `x`. Python's own objects need no keeping, and are returned untouched.
    """
    if _runtime.is_connected():
        _runtime.request("keep", tuple(_julia_values(x)))
    return x


def _julia_values(root: Any) -> Iterator[Any]:
    pending, seen = [root], set()
    while pending:
        value = pending.pop()
        if isinstance(value, JuliaValue):
            yield value
        elif isinstance(value, (tuple, list, dict)) and id(value) not in seen:
            seen.add(id(value))
            pending.extend(value.values() if isinstance(value, dict) else value)


def stats() -> dict[str, int]:
    """The ledger. It is all zeros until Julia starts, and asking does not start it.

    ``borrowed`` and ``borrowed_bytes`` count the tensors that Julia holds, and ``lent`` and
    ``lent_bytes`` the Julia arrays that Python holds. ``minor_collections`` and
    ``full_collections`` count the Julia collections that the bridge has asked for.
    """
    _runtime.join_running_julia()
    if not _runtime.is_connected():
        return dict.fromkeys(_LEDGER_FIELDS, 0)
    return dict(_runtime.request("stats")._asdict())
