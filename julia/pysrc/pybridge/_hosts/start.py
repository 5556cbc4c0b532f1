"""Choosing a host. It only brings Julia up; after that there is one code path."""

import os
import sys
from typing import NamedTuple

from pybridge._errors import SetupError
from pybridge._hosts import forks, guest, juliacall_host, libjulia
from pybridge._hosts.locate import Julia, find_julia, inspect_julia, package_folder


def start_julia() -> None:
    """Start Julia, or join the one in this process, and connect the halves."""
    running = libjulia.already_running()
    if running and forks.julia_is_inherited():
        raise RuntimeError(forks.REFUSAL)
    executable = None if running else choose_host().juliacall_executable
    julia = None if running or executable else find_julia()
    with guest.signals_postponed():
        if executable:
            juliacall_host.start()
        elif julia:
            os.environ.setdefault("JULIA_PYTHONCALL_EXE", sys.executable)  # for `using PythonCall`
            libjulia.start(julia)
        library = libjulia.already_running()
        if library is None:
            raise SetupError("juliacall started no Julia. Remove its `init=no` option.")
        libjulia.bootstrap(library, package_folder() / "bootstrap.jl")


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


def chosen_julia() -> Julia:
    """The Julia that the chosen host would start."""
    executable = choose_host().juliacall_executable
    return inspect_julia(executable, "") if executable else find_julia()
