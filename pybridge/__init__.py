"""Compute gradients in PyTorch and optimise in Julia, without running out of memory.

Importing this package starts nothing. Julia starts at the first call that needs it.
"""

import typing as _typing

from pybridge._autograd import differentiable
from pybridge._calls import include, seval
from pybridge._errors import JuliaError, SetupError
from pybridge._governor.out_of_memory import retry_on_oom
from pybridge._governor.pressure import govern, maybe_reclaim, reclaim
from pybridge._hosts import import_guard as _import_guard
from pybridge._isolated import isolated
from pybridge._objective import Objective
from pybridge._ownership import keep, scope, stats
from pybridge._report.leaks import assert_no_leaks
from pybridge._report.letting_go import release, to_host
from pybridge._report.notebook import load_ipython_extension as load_ipython_extension
from pybridge._report.recorder import Recorder
from pybridge._report.report import report
from pybridge._report.tracing import trace

if _typing.TYPE_CHECKING:
    from pybridge._optimizer import JuliaOptimizer

__version__ = "0.1.0"

__all__ = [
    "JuliaError",
    "JuliaOptimizer",
    "Objective",
    "Recorder",
    "SetupError",
    "assert_no_leaks",
    "differentiable",
    "govern",
    "include",
    "isolated",
    "keep",
    "maybe_reclaim",
    "reclaim",
    "release",
    "report",
    "retry_on_oom",
    "scope",
    "seval",
    "stats",
    "to_host",
    "trace",
]

_import_guard.install()

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name != "JuliaOptimizer":
            raise AttributeError(f"module 'pybridge' has no attribute {name!r}")
        from pybridge._optimizer import JuliaOptimizer  # on first use, since it imports torch

        return JuliaOptimizer


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
