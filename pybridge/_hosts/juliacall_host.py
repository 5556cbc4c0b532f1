"""Bringing Julia up through juliacall, when that takes no download."""

import importlib
import importlib.util
import os
import sys
import warnings
from pathlib import Path

from pybridge import _runtime
from pybridge._errors import SetupError
from pybridge._hosts import libjulia
from pybridge._hosts.locate import inspect_julia

_CURE = "Run `pybridge setup --juliacall`, or set PYBRIDGE_HOST=direct."


def is_installed() -> bool:
    return "juliacall" in sys.modules or importlib.util.find_spec("juliacall") is not None


def _option(name: str) -> str | None:
    """One of juliacall's own settings."""
    given = sys._xoptions.get(f"juliacall-{name}") or os.getenv(f"PYTHON_JULIACALL_{name.upper()}")
    return given if isinstance(given, str) else None


def ready_executable() -> str | None:
    """The Julia that juliacall would start, if its environment needs no resolving."""
    if not is_installed():
        return None
    if _option("exe") and _option("project"):
        return _option("exe")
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


def start(executable: str) -> None:
    libjulia.settle_openssl(inspect_julia(executable, _CURE), needed=True)
    os.environ.setdefault("PYTHON_JULIACALL_HANDLE_SIGNALS", "yes")
    with libjulia.python_keeps_its_signals(), warnings.catch_warnings():
        # The caller has no say in this order: a model exists before it is sent to Julia.
        warnings.filterwarnings("ignore", "torch was imported before juliacall")
        try:
            importlib.import_module("juliacall")
        except Exception as error:
            raise SetupError(f"juliacall did not start: {error}\n{_CURE}") from error


def before_import() -> None:
    """Prepare for an `import juliacall`, or refuse one that would load a second Julia."""
    if not is_installed():
        return
    running, executable = libjulia.already_running(), ready_executable()
    julia = None if executable is None else inspect_julia(executable, _CURE)
    if running is None:
        if julia is not None:
            libjulia.settle_openssl(julia, needed=True)
        return
    cure = "Import juliacall before pybridge's first call to Julia."
    if not _runtime.can_enter():
        raise ImportError(f"juliacall cannot join Julia from this thread or process. {cure}")
    ours = libjulia.folder_of(running).resolve()
    if julia is None or julia.executable.parent.resolve() != ours:
        theirs = "has no Julia ready yet" if julia is None else f"uses {julia.executable}"
        raise ImportError(
            f"pybridge has started the Julia in {ours}, and juliacall {theirs}. "
            f"Two cannot share a process. {cure}"
        )
    # juliacall's start then finds Julia running, and only has to load PythonCall.
    project = _option("project") or importlib.import_module("juliapkg").project()
    _runtime.request("add_to_load_path", project)
