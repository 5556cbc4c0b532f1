"""Holding Ctrl-C back, and every other signal that has a handler in Python."""

import contextlib
import ctypes
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Self

_libc: Any = ctypes.CDLL(None) if os.name == "posix" else None
_NUMBERS = tuple(map(int, signal.valid_signals()))
_low_level: Any = sys.modules["_signal"]  # `signal` makes enums, which costs more than a small step


class Postponed:
    """In its block, handlers wait until the end. They only ever run on the main thread.

    A signal that comes again, `patience` seconds after it was first held, is handled at once. That
    is the way out of a block that never ends.
    """

    def __init__(self, patience: float = math.inf) -> None:
        self._patience = patience
        self._handlers: dict[int, Callable[..., Any]] = {}
        self._waiting: dict[int, tuple[float, Any]] = {}
        self._is_open = False
        self.is_interrupted = False  # whether to raise KeyboardInterrupt at the end

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            handlers = zip(_NUMBERS, map(_low_level.getsignal, _NUMBERS), strict=True)
            self._handlers = {number: f for number, f in handlers if callable(f)}
            for number in self._handlers:
                _set_handler(number, self._on_signal)
        self._is_open = True
        return self

    def _on_signal(self, number: int, frame: Any) -> None:
        now = time.monotonic()
        if not self._is_open:
            self._handlers[number](number, frame)
        elif now - self._waiting.setdefault(number, (now, frame))[0] > self._patience:
            del self._waiting[number]
            self._handlers[number](number, frame)

    def __exit__(self, *_: object) -> None:
        self._is_open = False
        for number, handler in self._handlers.items():
            if _low_level.getsignal(number) == self._on_signal:
                _set_handler(number, handler)
        if self._waiting:
            with contextlib.ExitStack() as handlers:  # Each runs, even if another raises.
                for number, (_time, frame) in self._waiting.items():
                    handlers.callback(self._handlers[number], number, frame)
        if self.is_interrupted:
            raise KeyboardInterrupt


def _set_handler(number: int, handler: Callable[..., Any]) -> None:
    """Python's alone. Whatever C has installed, such as Julia's handler or a flag, stays."""
    action = ctypes.create_string_buffer(256)
    if _libc:
        _libc.sigaction(number, None, action)
    _low_level.signal(number, handler)
    if _libc:
        _libc.sigaction(number, action, None)
