"""Python's side of the gate: whether Julia is up, and each thread's way into it."""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from pybridge._hosts import forks, juliacall_host, libjulia
from pybridge._hosts.start import start_julia

MAX_THREADS = 30_000  # Julia numbers its threads in 16 bits, and never uses a number again

# Only enqueues, so it is safe on any thread, in a forked child and at shutdown.
give_back: Callable[[int], None]

# What waits for Julia's start, and the thread that must run it, if any.
after_start: dict[Callable[[], None], int | None] = {}

_entries: dict[str, Callable[..., Any]] = {}
_refusal: str | None = None
_starting = threading.RLock()
_adopted = 0

# A collection waits for each thread that is not marked as being outside Julia. Python marks Julia's
# main thread, named here until then, and Julia marks its calls into Python, where it can.
_main_to_mark = threading.main_thread().ident if sys.orig_argv else None
_calls_unmarked = ctypes.c_bool()


class _Thread(threading.local):
    """`call` and `request`, which each thread gets at its first use of them."""

    def __getattr__(self, name: str) -> Any:
        if name not in ("call", "request"):
            raise AttributeError(name)
        if _refusal is not None:
            raise RuntimeError(_refusal)
        if threading.current_thread() is not threading.main_thread():
            juliacall_host.refuse_threads_without_handlers()
        with _starting:
            if not _entries:
                _start()
        entries = _admit()
        if _main_to_mark != threading.get_ident():  # else it is beneath a call of juliacall's
            vars(self).update(entries)
        for waiting, ident in list(after_start.items()):
            if ident in (None, threading.get_ident()) and after_start.pop(waiting, 0) != 0:
                waiting()
        return entries[name]


thread = _Thread()


def request(name: str, *args: Any) -> Any:
    """Call one of the contract's Julia functions. Starts Julia if need be."""
    return thread.request(name, *args)


def _start() -> None:
    on_main = threading.current_thread() is threading.main_thread()
    running = libjulia.already_running() and not forks.julia_is_inherited()
    # Julia may be in a call into Python that began before PyBridge could mark it.
    is_late = running and (_main_to_mark or not sys.orig_argv) and not libjulia.has_bridge()
    if is_late and not on_main:
        raise RuntimeError(
            "another package started Julia, which cannot load PyBridge on this thread. First run "
            "`using PyBridge` in Julia, or call `pybridge.seval('1')` on the main thread."
        )
    if on_main or libjulia.already_running():
        start_julia()
        _calls_unmarked.value |= bool(is_late and not sys.orig_argv)
        return
    # Julia's first thread runs its tasks and timers, so it must outlast this one.
    started: Future[None] = Future()

    def be_julias_main_thread() -> None:
        global _main_to_mark
        try:
            start_julia()
        except BaseException as error:
            started.set_exception(error)
            return
        _main_to_mark = threading.get_ident()
        mark_main_thread()
        started.set_result(None)
        request("evaluate_code", "PyBridge.nogil(Base.wait)()")

    threading.Thread(target=be_julias_main_thread, name="Julia", daemon=True).start()
    started.result()


def mark_main_thread() -> None:
    global _main_to_mark
    if _main_to_mark == threading.get_ident() and libjulia.has_frames() is False:
        _main_to_mark = None
        libjulia.go_outside()


def _admit() -> dict[str, Callable[..., Any]]:
    """Prepare this thread to enter Julia, and give it its ways in."""
    global _adopted
    mark_main_thread()
    _adopted += libjulia.has_frames() is None
    if libjulia.has_frames() is None and _adopted > MAX_THREADS:
        raise RuntimeError(
            f"{MAX_THREADS} threads have called Julia, which can take no more. "
            "Call it from a pool of threads, and not from a new one each time."
        )
    if threading.current_thread() is threading.main_thread():
        return _entries
    return {name: functools.partial(_from_worker, entry) for name, entry in _entries.items()}


def _from_worker(entry: Callable[..., Any], *args: Any) -> Any:
    if not (_main_to_mark or _calls_unmarked):
        return entry(*args)
    with libjulia.uncollected():
        return entry(*args)


def connect(call: Any, request: Any, deleter: int, unmarked: int) -> None:
    """What Julia calls when the halves meet."""
    global give_back, _calls_unmarked
    give_back = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(deleter)
    _calls_unmarked = ctypes.c_bool.from_address(unmarked)
    _entries.update(call=call, request=request)
    libjulia.before_shutdown(_disconnect, "Julia has shut down. Call it before Python exits.")


def _disconnect(reason: str) -> None:
    global _refusal, _starting, thread
    _refusal, _starting, thread = reason if _entries else None, threading.RLock(), _Thread()


def is_connected() -> bool:
    return bool(_entries)


def can_enter() -> bool:
    """Whether Julia is up, in this very process."""
    return bool(_entries) and _refusal is None


def join_running_julia() -> None:
    """Connect to a Julia that something else started in this process, but start none."""
    if not _entries and libjulia.already_running() and not forks.julia_is_inherited():
        request("shares_device", "cpu", 0)


def shares_memory_of(device: Any) -> bool:
    """Whether a running Julia can borrow tensors on the torch `device`."""
    return device.type == "cpu" or (
        can_enter() and request("shares_device", device.type, device.index or 0)
    )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _disconnect(forks.REFUSAL))
