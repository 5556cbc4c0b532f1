"""Making `import juliacall` safe, whether or not pybridge has started Julia by then."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from pybridge import _gate
from pybridge._hosts import guest, juliacall_host, libjulia


class _Guard:
    def find_spec(self, name: str, path: Any = None, _target: Any = None) -> Any:
        # PythonCall sets this variable when it imports juliacall into a Julia that is running.
        if name != "juliacall" or os.environ.get("PYTHON_JULIACALL_INIT") == "no":
            return None
        spec: Any = PathFinder.find_spec(name, path)
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = functools.partial(_import, spec.loader.exec_module)
        return spec


def _import(execute: Callable[[Any], None], module: Any) -> None:
    os.environ.setdefault("PYTHON_JULIACALL_HANDLE_SIGNALS", "yes")
    julia = juliacall_host.ready_julia()
    if libjulia.already_running() is None:
        if julia is not None:
            libjulia.settle_openssl(julia, needed=True)
        with guest.signals_postponed(), libjulia.loaded_as_a_guest():
            execute(module)
        return _gate.mark_main_thread()
    cure = "Import juliacall before pybridge's first call to Julia."
    if not _gate.can_enter():
        raise ImportError(f"juliacall cannot join Julia from this process. {cure}")
    ours = Path(_gate.request("evaluate_code", "Base.Sys.BINDIR")).resolve()
    if julia is None or julia.executable.parent.resolve() != ours:
        theirs = "has no Julia ready yet" if julia is None else f"uses {julia.executable}"
        raise ImportError(
            f"pybridge has started the Julia in {ours}, and juliacall {theirs}. "
            f"Two cannot share a process. {cure}"
        )
    # juliacall's start then finds Julia running, and only has to load PythonCall.
    project = juliacall_host.option("project") or importlib.import_module("juliapkg").project()
    _gate.request("evaluate_code", "path -> Base.push!(Base.LOAD_PATH, path)")(project)
    with libjulia.inside(), libjulia.loaded_as_a_guest():
        execute(module)


def install() -> None:
    sys.meta_path.insert(0, _Guard())
    if "juliacall" in sys.modules and libjulia.already_running():
        _gate.mark_main_thread()  # now, since the first call may come from another thread
