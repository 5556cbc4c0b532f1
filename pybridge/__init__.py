"""Compute gradients in PyTorch and optimise in Julia, without running out of memory.

Importing this package starts nothing. Julia starts at the first call that needs it.
"""

from pybridge._calls import include, seval
from pybridge._errors import JuliaError, SetupError
from pybridge._governor.out_of_memory import retry_on_oom
from pybridge._governor.pressure import govern, maybe_reclaim, reclaim
from pybridge._isolated import isolated
from pybridge._objective import Objective
from pybridge._ownership import keep, scope, stats
from pybridge._report.leaks import assert_no_leaks
from pybridge._report.letting_go import release, to_host
from pybridge._report.notebook import load_ipython_extension
from pybridge._report.recorder import Recorder
from pybridge._report.report import report
from pybridge._report.tracing import trace

__version__ = "0.1.0"

__all__ = [
    "JuliaError",
    "Objective",
    "Recorder",
    "SetupError",
    "assert_no_leaks",
    "govern",
    "include",
    "isolated",
    "keep",
    "load_ipython_extension",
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
