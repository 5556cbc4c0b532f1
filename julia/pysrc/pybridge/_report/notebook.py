"""`%load_ext pybridge`, with `%memreport` and `%reclaim`."""

import sys
from typing import Any

from pybridge import _torch_private as private
from pybridge._cells import register_julia_magic
from pybridge._governor.pressure import reclaim
from pybridge._governor.readings import loaded_torch
from pybridge._report.edges import instance_dict
from pybridge._report.report import Report, report
from pybridge._report.roots import HISTORY_NAME, STORED_ERRORS, is_history
from pybridge._report.walk import Root, Walk


def load_ipython_extension(shell: Any) -> None:
    """What ``%load_ext pybridge`` runs."""

    def memreport(_line: str) -> Report:
        """Show who holds tensor memory, and what frees it."""
        return report()

    def reclaim_magic(_line: str) -> None:
        """Drop stored tracebacks and the tensors in the output history, then reclaim()."""
        dropped = [*_drop_errors(shell), *_drop_history(shell)]
        print(f"Dropped {', '.join(dropped) or 'nothing'}; {reclaim()}.")

    shell.register_magic_function(memreport, magic_name="memreport")
    shell.register_magic_function(reclaim_magic, magic_name="reclaim")
    register_julia_magic(shell)


def _drop_errors(shell: Any) -> list[str]:
    stored = any(getattr(sys, name, None) is not None for name in STORED_ERRORS)
    for name in (*STORED_ERRORS, "last_type"):
        vars(sys).pop(name, None)
    for formatter in (shell.InteractiveTB, shell.SyntaxTB):
        if getattr(formatter, "tb", None) is not None:
            formatter.tb = None
    if shell.last_execution_result is not None:
        shell.last_execution_result.error_in_exec = shell.last_execution_result.result = None
    return ["the stored traceback"] if stored else []


def _holds_tensors(shell: Any, value: Any) -> bool:
    torch = loaded_torch()
    if torch is None:
        return False
    walk = Walk(torch)
    walk.fence_off([shell, shell.user_ns, *map(instance_dict, list(sys.modules.values()))])
    with private.no_torch_functions():
        walk.visit([Root("", value, "history")])
    return bool(walk.finish())


def _drop_history(shell: Any) -> list[str]:
    outputs = shell.user_ns.get("_oh", {})
    numbers = [number for number, value in outputs.items() if _holds_tensors(shell, value)]
    for number in numbers:
        del outputs[number]
    for name, value in list(shell.user_ns_hidden.items()):
        if HISTORY_NAME.fullmatch(name) and _holds_tensors(shell, value):
            if name in shell.user_ns and is_history(shell, name, shell.user_ns[name]):
                del shell.user_ns[name]
            del shell.user_ns_hidden[name]
    for name in ("_", "__", "___"):
        if _holds_tensors(shell, getattr(shell.displayhook, name)):
            setattr(shell.displayhook, name, "")
    return [f"Out[{number}]" for number in numbers]
