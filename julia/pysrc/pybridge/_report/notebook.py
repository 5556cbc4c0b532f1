"""`%load_ext pybridge`, with `%memreport` and `%reclaim`."""

import sys
from typing import Any

from pybridge._cells import register_julia_magic
from pybridge._governor.ladder import Reclaimed, bytes_in_use
from pybridge._governor.pressure import reclaim
from pybridge._report.census import take_census
from pybridge._report.owners import spell_path
from pybridge._report.report import Report, report
from pybridge._report.roots import RECENT_OUTPUTS, STORED_ERRORS, is_history


def load_ipython_extension(shell: Any) -> None:
    """What ``%load_ext pybridge`` runs."""

    def memreport(_line: str) -> Report:
        """Show who holds tensor memory, and what frees it."""
        return report()

    def reclaim_magic(_line: str) -> None:
        """Drop stored tracebacks and the tensors in the output history, then reclaim()."""
        outputs = _outputs_with_memory()
        before = bytes_in_use()
        dropped = [*_drop_errors(shell), *_drop_history(shell, outputs)]
        at_once = max(before - bytes_in_use(), 0)
        later = reclaim()
        freed = Reclaimed(at_once + later.freed_bytes, {"history": at_once, **later.stages})
        print(f"Dropped {', '.join(dropped) or 'nothing'}; {freed}.")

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


def _outputs_with_memory() -> set[str]:
    """The names in the history that any row's cure asks to drop."""
    accounts = take_census(with_arrays=True).accounts
    return {spell_path(x.path) for one in accounts for x in one.holders() if x.kind == "history"}


def _drop_history(shell: Any, names: set[str]) -> list[str]:
    outputs = shell.user_ns.get("_oh", {})
    numbers = [number for number in outputs if f"Out[{number}]" in names]
    for number in numbers:
        del outputs[number]
    for name in names & shell.user_ns_hidden.keys():
        if name in shell.user_ns and is_history(shell, name, shell.user_ns[name]):
            del shell.user_ns[name]
        del shell.user_ns_hidden[name]
    for name in names.intersection(RECENT_OUTPUTS):
        setattr(shell.displayhook, name, "")
    return [f"Out[{number}]" for number in numbers]
