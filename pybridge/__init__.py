"""Compute gradients in PyTorch and optimise in Julia, without running out of memory.

Importing this package starts nothing. Julia starts at the first call that needs it.
"""

from pybridge._calls import include, seval
from pybridge._errors import JuliaError, SetupError
from pybridge._governor.out_of_memory import retry_on_oom
from pybridge._governor.pressure import govern, maybe_reclaim, reclaim
from pybridge._objective import Objective
from pybridge._ownership import keep, scope, stats

__version__ = "0.1.0"

__all__ = [
    "JuliaError",
    "Objective",
    "SetupError",
    "govern",
    "include",
    "keep",
    "maybe_reclaim",
    "reclaim",
    "retry_on_oom",
    "scope",
    "seval",
    "stats",
]
