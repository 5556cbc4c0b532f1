"""The connection to Julia: whether it is up, who may enter it, and the two ways in."""

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any

from pybridge._hosts import forks
from pybridge._hosts.libjulia import already_running


class _Connection:
    """What Julia hands over when the halves meet."""

    def __init__(
        self, call: Callable[..., Any], request: Callable[..., Any], deleter_address: int
    ) -> None:
        self.call = call
        self.request = request
        # Only enqueues, so it is safe on any thread, in a forked child and at shutdown.
        self.give_back = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(deleter_address)
        self.owner: int | None = threading.get_ident()
        self.refusal = (
            "Julia can be entered only from the thread that started it. Make this call on "
            "the main thread; tensors that came from Julia may be used on any thread."
        )


_connection: _Connection | None = None

# Run once, in order, as soon as the halves have met from Python's side.
after_start: list[Callable[[], None]] = []


def connect(call: Callable[..., Any], request: Callable[..., Any], deleter_address: int) -> None:
    global _connection
    _connection = _Connection(call, request, deleter_address)


def disconnect(reason: str) -> None:
    """Refuse every later entry, with `reason`."""
    if _connection is not None:
        _connection.owner = None
        _connection.refusal = reason


def is_connected() -> bool:
    return _connection is not None


def can_enter() -> bool:
    """Whether Julia is up and this thread may enter it."""
    return _connection is not None and _connection.owner == threading.get_ident()


def enter() -> _Connection:
    """The connection, for the owner thread. Starts Julia if need be."""
    if _connection is None:
        from pybridge._hosts.start import start_julia

        start_julia()
        while after_start:
            after_start.pop(0)()
    assert _connection is not None
    if _connection.owner != threading.get_ident():
        raise RuntimeError(_connection.refusal)
    return _connection


def join_running_julia() -> None:
    """Connect to a Julia that something else started in this process, but start none."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if _connection is not None or not on_main_thread:
        return
    if already_running() and not forks.julia_is_inherited():
        enter()


def request(name: str, *args: Any) -> Any:
    """Run one of the `requests` in `julia/src/python/entry.jl`."""
    return enter().request(name, *args)


def shares_memory_of(device: Any) -> bool:
    """Whether a running Julia can borrow tensors on the torch `device`."""
    return device.type == "cpu" or (can_enter() and request("shared_device") == device.type)


def give_back_function() -> Callable[[int], None]:
    assert _connection is not None
    return _connection.give_back


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: disconnect(forks.REFUSAL))
