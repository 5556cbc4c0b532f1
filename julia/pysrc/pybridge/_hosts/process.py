"""Sharing one process with Julia: its faults, its signals, its output and its exit."""

import atexit
import codecs
import contextlib
import ctypes
import faulthandler
import functools
import gc
import importlib.util
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from pybridge._hosts.guest import fault_action

_libc: Any = ctypes.CDLL(None) if os.name == "posix" else None


def share_process(faults: tuple[int, int], julia_has_handlers: bool) -> bool:
    """Returns whether Python is first, which an embedded one, with no command line, is not."""
    if julia_has_handlers and sys.platform == "linux":
        _share_faults(*faults)
    if julia_has_handlers and _libc and not sys.orig_argv:
        _share_signals()
    return bool(sys.orig_argv)


def lacking() -> tuple[str, ...]:
    """The packages that all but exchange needs, and that this Python does not have."""
    needed = ("cloudpickle", "numpy", "psutil", "rich")
    return tuple(name for name in needed if importlib.util.find_spec(name) is None)


def _wrap(module: Any, name: str, context: Callable[[], Any]) -> None:
    if hasattr(module, name):
        setattr(module, name, context()(getattr(module, name)))


def _share_faults(handler: int, table_address: int) -> None:
    """Keep the handler of `abi/faults.jl` in front of whatever else wants SIGSEGV."""
    table, ours = (ctypes.c_void_p * 36).from_address(table_address), (ctypes.c_void_p * 32)()
    theirs = ctypes.byref(table, 4 * ctypes.sizeof(ctypes.c_void_p))
    _libc.sigaction(signal.SIGSEGV, None, ours)
    functions = _libc.jl_get_pgcstack, _libc.sigaction, _libc["raise"]
    table[:4] = [ours[0], *(ctypes.cast(f, ctypes.c_void_p).value for f in functions)]
    ctypes.memmove(theirs, fault_action, len(fault_action))
    ours[0] = handler
    _libc.sigaction(signal.SIGSEGV, ours, None)

    @contextlib.contextmanager
    def stepping_aside() -> Iterator[None]:
        stack = ctypes.create_string_buffer(64)
        _libc.sigaltstack(None, stack)
        _libc.sigaction(signal.SIGSEGV, theirs, None)
        try:
            yield
        finally:
            _libc.sigaction(signal.SIGSEGV, ours, theirs)
            _libc.sigaltstack(stack, None)

    low_level: Any = sys.modules["_signal"]
    set_handler = low_level.signal

    # Python's record still says SIG_DFL, so code that restores every handler, as Lightning does
    # after `fit`, would remove Julia's.
    @functools.wraps(set_handler)
    def set_behind_ours(number: int, new: Any) -> Any:
        with stepping_aside() if number == signal.SIGSEGV else contextlib.nullcontext():
            return set_handler(number, new)

    low_level.signal = set_behind_ours
    _wrap(faulthandler, "enable", stepping_aside)
    _wrap(faulthandler, "disable", stepping_aside)
    if not sys.orig_argv:  # Julia outlasts this Python, whose end would take the handler away.
        atexit.register(faulthandler.disable)


def _share_signals() -> None:
    """Julia blocks these, to await them on a thread of its own, and a child would inherit that."""
    blocked = {signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGABRT, signal.SIGUSR1}
    low_level: Any = sys.modules["_signal"]
    set_handler = low_level.signal

    @functools.wraps(set_handler)
    def set_and_unblock(number: int, handler: Any) -> Any:
        former = set_handler(number, handler)
        if number in blocked - {signal.SIGINT}:
            how = signal.SIG_BLOCK if handler == signal.SIG_DFL else signal.SIG_UNBLOCK
            signal.pthread_sigmask(how, [number])
        return former

    def in_forked_child() -> None:
        low_level.signal = set_handler
        for number in (*blocked, signal.SIGUSR2):
            if signal.getsignal(number) is None:  # Julia's
                is_interrupt = number == signal.SIGINT
                signal.signal(
                    number, signal.default_int_handler if is_interrupt else signal.SIG_DFL
                )
        signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)

    @contextlib.contextmanager
    def unblocked() -> Iterator[None]:
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    low_level.signal = set_and_unblock
    os.register_at_fork(after_in_child=in_forked_child)
    _wrap(sys.modules.get("subprocess"), "_fork_exec", unblocked)
    _wrap(__import__("_posixsubprocess"), "fork_exec", unblocked)
    _wrap(os, "posix_spawn", unblocked)


_decoders = {
    name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")
}
_flushed = 0.0


def write_output(name: str, text: str) -> None:
    """Unbuffered, but for a notebook, whose flush is too slow for each line. No text flushes."""
    global _flushed
    stream, data = getattr(sys, name), text.encode(errors="surrogateescape")
    if stream is getattr(sys, f"__{name}__") and hasattr(stream, "buffer"):
        stream.flush()
        stream.buffer.write(data)
        stream.flush()
    elif stream is not None:
        stream.write(_decoders[name].decode(data))
        if not text or time.monotonic() > _flushed:
            _flushed = max(_flushed, time.monotonic() - 2) + 0.1  # ten a second, or twenty at once
            for _ in range(2):  # a notebook's thread sends after the first, and needs the GIL
                getattr(stream, "flush", bool)()


def exit_python(status: int) -> None:
    """End the process as Python would, unless it is Python that is ending it."""
    if not threading.main_thread().is_alive():
        return
    _flush_files()  # no frame unwinds, so those that frames hold are never closed
    if threading.current_thread() is threading.main_thread():
        ctypes.pythonapi.Py_Exit(status)
    atexit._run_exitfuncs()
    _flush_files()
    os._exit(status)


def _flush_files() -> None:
    for file in (sys.stdout, sys.stderr, *gc.get_objects()):
        if io.IOBase.__base__ in type(file).__mro__:
            with contextlib.suppress(Exception):
                file.flush()
