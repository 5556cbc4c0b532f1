"""Giving back all that can be given back, across both collectors."""

import gc
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from pybridge import _runtime


@dataclass(frozen=True)
class Reclaimed:
    """What `reclaim` gave back: the total, and the bytes by stage."""

    freed_bytes: int
    stages: dict[str, int]


def reclaim() -> Reclaimed:
    """Run both collectors now, and finish every queued release. It does not start Julia."""
    process = psutil.Process()
    stages: dict[str, int] = {}

    def run(name: str, stage: Callable[[], object]) -> None:
        before = process.memory_info().rss
        stage()
        stages[name] = max(before - process.memory_info().rss, 0)

    run("python", gc.collect)
    if _runtime.can_enter():
        run("queues", lambda: _runtime.request("drain"))
        run("julia_full", lambda: _runtime.request("collect", True))
    return Reclaimed(sum(stages.values()), stages)
