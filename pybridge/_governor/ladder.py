"""Giving back all that can be given back, across both collectors and torch's caches.

The ladder is a generator that yields what it wants of Julia. When Julia drives it, the collector
runs with no Python frame beneath it, where Ctrl-C could not unwind safely.
"""

import gc
from collections.abc import Generator
from dataclasses import dataclass
from typing import Literal, TypeVar

from pybridge import _runtime
from pybridge._governor import readings
from pybridge._governor.budget import format_bytes

T = TypeVar("T")
Rung = Literal["queues", "julia_minor", "julia_full", "caches"]
Steps = Generator[Rung, int, T]  # Julia answers with how many holds on either side it ended

_MOST_ROUNDS = 16


@dataclass(frozen=True)
class Reclaimed:
    """What `reclaim` gave back.

    Attributes:
        freed_bytes: The fall in bytes in use, over the host and all devices.
        stages: The bytes by stage, in order. The last, ``caches``, is memory that was already
            free and has gone back to the system, so it is no part of `freed_bytes`.
    """

    freed_bytes: int
    stages: dict[str, int]

    def __str__(self) -> str:
        stages = ", ".join(f"{name} {format_bytes(n)}" for name, n in self.stages.items() if n)
        return f"freed {format_bytes(self.freed_bytes)}" + (f" ({stages})" if stages else "")


def drive(steps: Steps[T]) -> T:
    """Run `steps` from Python. Julia's rungs are skipped if this thread cannot enter Julia."""
    _runtime.join_running_julia()
    try:
        rung = next(steps)
        while True:
            rung = steps.send(_runtime.request("climb", rung) if _runtime.can_enter() else 0)
    except StopIteration as stop:
        result: T = stop.value
        return result
    finally:
        steps.close()


def _in_use() -> int:
    return readings.host_signal()() + sum(used for used, _ in readings.device_use().values())


def _held() -> int:
    return readings.resident_bytes() + sum(held for _, held in readings.device_use().values())


def ladder() -> Steps[Reclaimed]:
    stages = dict.fromkeys(("queues", "julia_minor", "python", "julia_full"), 0)

    def climb(stage: Rung | Literal["python"]) -> Steps[bool]:
        """Whether it got anywhere."""
        before, ended = _in_use(), 0
        if stage == "python":
            gc.collect()
        else:
            ended = yield stage
        freed = max(before - _in_use(), 0)
        stages[stage] += freed
        return ended > 0 or freed > 2**20

    yield from climb("queues")
    yield from climb("julia_minor")
    # A round may free only one link, and a tiny one, of a chain that runs through both heaps.
    for _ in range(_MOST_ROUNDS):
        yield from climb("python")
        yield from climb("queues")
        if not (yield from climb("julia_full")):
            break

    freed_bytes, before = sum(stages.values()), _held()
    yield "caches"  # a GPU package's pool, which torch cannot allocate from
    if readings.device_use():
        readings.accelerator().empty_cache()
    readings.trim_host()
    return Reclaimed(freed_bytes, stages | {"caches": max(before - _held(), 0)})
