"""Bringing Julia up through juliacall, when that takes no download."""

import importlib
import importlib.util
import os
import sys
import warnings
from pathlib import Path

from pybridge._errors import SetupError
from pybridge._hosts.locate import Julia, inspect_julia

_CURE = "Run `pybridge setup --juliacall`, or set PYBRIDGE_HOST=direct."


def is_installed() -> bool:
    return "juliacall" in sys.modules or importlib.util.find_spec("juliacall") is not None


def option(name: str) -> str | None:
    """One of juliacall's own settings."""
    given = sys._xoptions.get(f"juliacall-{name}") or os.getenv(f"PYTHON_JULIACALL_{name.upper()}")
    return given if isinstance(given, str) else None


def refuse_threads_without_handlers() -> None:
    config = getattr(sys.modules.get("juliacall"), "CONFIG", {})
    if config.get("opt_handle_signals", "yes") != "yes":
        raise RuntimeError(
            "juliacall started Julia without its signal handlers, so only the main thread can call "
            "it. Import pybridge before juliacall, or set PYTHON_JULIACALL_HANDLE_SIGNALS=yes."
        )


def ready_executable() -> str | None:
    """The Julia that juliacall would start, if its environment needs no resolving."""
    if not is_installed():
        return None
    if option("exe") and option("project"):
        return option("exe")
    import juliapkg
    from juliapkg.state import STATE

    # Even a dry run creates the project's folder, so look before asking.
    project = Path(STATE["project"], "Project.toml")
    if not project.is_file() or b"PythonCall" not in project.read_bytes():
        return None
    try:
        return str(juliapkg.executable()) if juliapkg.resolve(dry_run=True) else None
    except OSError:  # it takes a lock, which a read-only install cannot
        return None


def ready_julia() -> Julia | None:
    executable = ready_executable()
    return None if executable is None else inspect_julia(executable, _CURE)


def start() -> None:
    """`_import_guard.py` wraps this import, as it does a user's."""
    with warnings.catch_warnings():
        # The caller has no say in this order: a model exists before it is sent to Julia.
        warnings.filterwarnings("ignore", "torch was imported before juliacall")
        try:
            importlib.import_module("juliacall")
        except Exception as error:
            raise SetupError(f"juliacall did not start: {error}\n{_CURE}") from error
