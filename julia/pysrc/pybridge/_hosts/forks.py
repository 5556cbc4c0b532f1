"""Telling whether the Julia in this process is a copy of the parent's, which must not be entered.

A fork copies only the calling thread, so such a Julia would hang at its first collection.
"""

import os
from pathlib import Path

from pybridge._hosts.libjulia import already_running

REFUSAL = (
    "Julia does not survive a fork, so this child process cannot call it. Call Julia in "
    "the parent, or start the child with multiprocessing's 'spawn' method."
)
_FORKED_WITH_NO_EXEC = 0x40  # among the flags in Linux's /proc/PID/stat

_inherited: bool | None = None  # known only if this module was loaded before the fork


def _note_fork() -> None:
    global _inherited
    _inherited = already_running() is not None


def julia_is_inherited() -> bool:
    if _inherited is not None:
        return _inherited
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        if not flags & _FORKED_WITH_NO_EXEC:
            return False
        return bool(_julia_mappings("self") & _julia_mappings(os.getppid()))
    except OSError:
        return False


def _julia_mappings(process: object) -> set[bytes]:
    lines = Path(f"/proc/{process}/maps").read_bytes().splitlines()
    return {line for line in lines if b"/libjulia" in line}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
