"""Undoing what Julia's start does to the process. The rest is `process.py`'s."""

import contextlib
import ctypes
import locale
import os
import platform
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pybridge._hosts.signals import Postponed

_libc: Any = ctypes.CDLL(None) if os.name == "posix" else None

# Linux's numbers for the calls rt_sigtimedwait and tgkill.
_CALLS = {"x86_64": (128, 234), "aarch64": (137, 131)}.get(platform.machine())

fault_action = ctypes.create_string_buffer(256)  # what SIGSEGV did before Julia took it


@contextlib.contextmanager
def _actions_kept() -> Iterator[None]:
    """Python's own record of them would miss those that C has set."""
    julias = {signal.SIGSEGV, *[signal.SIGBUS] * (sys.platform == "darwin")}
    numbers = signal.valid_signals() - julias if _libc else ()
    actions = {n: ctypes.create_string_buffer(256) for n in numbers if n < 32}
    for number, action in actions.items():
        _libc.sigaction(number, None, action)
    try:
        yield
    finally:
        for number, action in actions.items():
            _libc.sigaction(number, action, None)


@contextlib.contextmanager
def signals_postponed() -> Iterator[None]:
    """Run Python's handlers after the block, since one that raises would leave Julia half up."""
    with Postponed(), _actions_kept():
        yield


def keep_blocking(undo: contextlib.ExitStack) -> None:
    for descriptor in (0, 1, 2) if _libc else ():
        with contextlib.suppress(OSError):  # it is closed
            undo.callback(os.set_blocking, descriptor, os.get_blocking(descriptor))


def initialise(start: Callable[[], None]) -> None:
    """Run `start`, which initialises Julia, and put back all that Julia does not need."""
    if not _libc:
        return start()
    _libc.sigaction(signal.SIGSEGV, None, fault_action)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    with contextlib.ExitStack() as undo:
        undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        undo.enter_context(_actions_kept())
        undo.callback(locale.setlocale, locale.LC_ALL, locale.setlocale(locale.LC_ALL))
        keep_blocking(undo)
        for name in {"OPENBLAS_DEFAULT_NUM_THREADS", "OPENBLAS_MAIN_FREE"} - os.environ.keys():
            undo.callback(os.unsetenv, name)
        if sys.platform == "linux" and _CALLS:
            done = threading.Event()
            watcher = threading.Thread(target=_park_listener, args=(_threads(), done, *_CALLS))
            watcher.start()
            undo.callback(watcher.join)
            undo.callback(done.set)
        start()


def _threads() -> set[Path]:
    return set(Path("/proc/self/task").glob("*"))


def _waits_in(thread: Path) -> str:
    try:
        return (thread / "syscall").read_text().split()[0]
    except OSError:
        return ""


def _park_listener(known: set[Path], done: threading.Event, sigwait: int, tgkill: int) -> None:
    """Stop the thread on which Julia waits for SIGINT, SIGTERM, SIGQUIT and SIGUSR1, at its birth.

    It would get them whenever the main thread cannot, as in a stopped job, and end the process. No
    call stops it, so it is sent a signal whose handler is `pause`, with every other blocked.
    """
    found: list[Path] = []
    is_last = False
    while not found:
        if is_last:  # Julia was told to handle no signals
            return
        is_last = done.wait(1e-4)
        found = [thread for thread in _threads() - known if _waits_in(thread) == str(sigwait)]
    action = (ctypes.c_void_p * 32)(ctypes.cast(_libc.pause, ctypes.c_void_p))
    _libc.sigfillset(ctypes.byref(action, ctypes.sizeof(ctypes.c_void_p)))
    kept = ctypes.create_string_buffer(256)
    _libc.sigaction(signal.SIGRTMAX, action, kept)
    _libc.syscall(tgkill, os.getpid(), int(found[0].name), signal.SIGRTMAX)
    while _waits_in(found[0]) in (str(sigwait), "running"):
        time.sleep(1e-4)
    _libc.sigaction(signal.SIGRTMAX, kept, None)
