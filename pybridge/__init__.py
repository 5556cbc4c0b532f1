"""Compute gradients in PyTorch and optimise in Julia, without running out of memory.

Importing this package starts nothing. Julia starts at the first call that needs it.
"""

from pybridge._calls import include, seval
from pybridge._errors import JuliaError, SetupError
from pybridge._objective import Objective
from pybridge._ownership import keep, scope, stats
from pybridge._reclaim import reclaim

__version__ = "0.1.0"

__all__ = [
    "JuliaError",
    "Objective",
    "SetupError",
    "include",
    "keep",
    "reclaim",
    "scope",
    "seval",
    "stats",
]
