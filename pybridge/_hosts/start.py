"""Choosing a host. It only brings Julia up; after that there is one code path."""

import atexit
import ctypes
import os
import sys
import threading
from typing import NamedTuple

from pybridge import _runtime
from pybridge._errors import SetupError
from pybridge._hosts import forks, juliacall_host, libjulia
from pybridge._hosts.locate import find_julia, package_folder


def start_julia() -> None:
    """Start Julia, or join the one in this process, and connect the halves."""
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError(
            "Julia must be started on the main thread, and can be entered only from there. "
            "Make this call on the main thread."
        )
    running = libjulia.already_running()
    if running and forks.julia_is_inherited():
        raise RuntimeError(forks.REFUSAL)
    library = running or _bring_up()
    libjulia.bootstrap(library, package_folder() / "bootstrap.jl")
    # Registered after the host's own hook, so it runs before Julia shuts down.
    atexit.register(_runtime.disconnect, "Julia has shut down. Call it before Python exits.")


class HostChoice(NamedTuple):
    name: str
    reason: str
    juliacall_executable: str | None = None


def choose_host() -> HostChoice:
    """The host that would start Julia in a process that has none yet."""
    forced = os.environ.get("PYBRIDGE_HOST", "")
    if forced not in ("", "direct", "juliacall"):
        raise SetupError(
            f"PYBRIDGE_HOST is {forced!r}. Set it to direct or juliacall, or unset it."
        )
    if forced == "direct":
        return HostChoice("direct", "PYBRIDGE_HOST says so")
    # PythonCall sets this in its own process, and a spawned child inherits it.
    if os.environ.get("PYTHON_JULIACALL_INIT") == "no":
        return HostChoice("direct", "PYTHON_JULIACALL_INIT is no")
    executable = juliacall_host.ready_executable()
    if executable is not None:
        reason = "PYBRIDGE_HOST says so" if forced else "its Julia environment is ready"
        return HostChoice("juliacall", reason, executable)
    installed = juliacall_host.is_installed()
    reason = "juliacall's environment is not ready" if installed else "juliacall is not installed"
    if forced:
        raise SetupError(
            f"PYBRIDGE_HOST is juliacall, but {reason}. "
            "Run `pybridge setup --juliacall`, or unset PYBRIDGE_HOST."
        )
    return HostChoice("direct", reason)


def _bring_up() -> ctypes.PyDLL:
    executable = choose_host().juliacall_executable
    if executable is None:
        return _start_directly()
    juliacall_host.start(executable)
    library = libjulia.already_running()
    if library is None:
        raise SetupError("juliacall started no Julia. Remove its `init=no` option.")
    return library


def _start_directly() -> ctypes.PyDLL:
    julia = find_julia()
    os.environ.setdefault("JULIA_PYTHONCALL_EXE", sys.executable)  # for a later `using PythonCall`
    library = libjulia.start(julia)
    process = os.getpid()

    @atexit.register
    def shut_down() -> None:
        if os.getpid() == process:  # a forked child has none of Julia's threads
            libjulia.shut_down(library)

    return library
