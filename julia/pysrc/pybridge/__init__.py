"""Compute gradients in PyTorch and optimise in Julia, without running out of memory.

Importing this package starts nothing. Julia starts at the first call that needs it.
"""

import importlib as _importlib
import typing as _typing

from pybridge import _import_guard
from pybridge._calls import JuliaValue, include, nogil, seval
from pybridge._errors import JuliaError, SetupError
from pybridge._governor.ladder import Reclaimed
from pybridge._governor.pressure import govern, maybe_reclaim, reclaim
from pybridge._isolated import isolated
from pybridge._memory.trees import to_host
from pybridge._objective import Objective
from pybridge._objective.operators import Operator
from pybridge._ownership import keep, scope, stats, trace
from pybridge._recovery import retry_on_oom
from pybridge._report.devices import DeviceUse
from pybridge._report.leaks import assert_no_leaks
from pybridge._report.notebook import load_ipython_extension as load_ipython_extension
from pybridge._report.recorder import Recorder
from pybridge._report.report import Holder, Report, report

if _typing.TYPE_CHECKING:
    from pybridge._autograd.julia_operation import JuliaOperation, differentiable
    from pybridge._optimizer import JuliaOptimizer
    from pybridge._release import release

__version__ = "0.1.0"

__all__ = [
    "DeviceUse",
    "Holder",
    "JuliaError",
    "JuliaOperation",
    "JuliaOptimizer",
    "JuliaValue",
    "Objective",
    "Operator",
    "Reclaimed",
    "Recorder",
    "Report",
    "SetupError",
    "assert_no_leaks",
    "differentiable",
    "govern",
    "include",
    "isolated",
    "keep",
    "maybe_reclaim",
    "nogil",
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

# Loaded on first use, since they import torch.
_LATER = {
    "JuliaOperation": "_autograd.julia_operation",
    "JuliaOptimizer": "_optimizer",
    "differentiable": "_autograd.julia_operation",
    "release": "_release",
}

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LATER:
            raise AttributeError(f"module 'pybridge' has no attribute {name!r}")
        return getattr(_importlib.import_module(f"pybridge.{_LATER[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
