"""Giving back all that can be given back, across both collectors and torch's caches."""

import gc
from dataclasses import dataclass

from pybridge import _gate
from pybridge._governor import readings
from pybridge._governor.budget import format_bytes
from pybridge._memory import drop_idle_rings

_MOST_ROUNDS = 16


@dataclass(frozen=True)
class Reclaimed:
    """What `reclaim` gave back.

    Attributes:
        freed_bytes: The fall in bytes in use, over the host and all devices.
        stages: The bytes by stage, in order. The last, ``caches``, is memory that was already
            free and has gone back to the system, so `freed_bytes` does not count it.
    """

    freed_bytes: int
    stages: dict[str, int]

    def __str__(self) -> str:
        freed = {name: n for name, n in self.stages.items() if n and name != "caches"}
        stages = ", ".join(f"{name} {format_bytes(n)}" for name, n in freed.items())
        text = f"freed {format_bytes(self.freed_bytes)}" + (f" ({stages})" if stages else "")
        if returned := self.stages.get("caches"):
            return f"{text}, and gave {format_bytes(returned)} of free memory back to the system"
        return text


def in_julia(stage: str) -> int:
    """Run a stage there if Julia is up, and return how many leases and loans that ended."""
    _gate.join_running_julia()
    return int(_gate.request("climb", stage)) if _gate.can_enter() else 0


def bytes_in_use() -> int:
    on_host, _ = readings.host_use(readings.shared_bytes())
    return on_host + sum(used for used, _ in readings.device_use().values())


def _held() -> int:
    return readings.resident_bytes() + sum(held for _, held in readings.device_use().values())


def ladder(*, pinned_cache: bool = False) -> Reclaimed:
    """The pressure check leaves the `pinned_cache`, whose refilling it would take for growth."""
    stages = dict.fromkeys(("queues", "julia_minor", "python", "julia_full"), 0)

    def climb(stage: str) -> bool:
        """Whether it got anywhere."""
        before, ended = bytes_in_use(), 0
        if stage == "python":
            gc.collect()
        else:
            ended = in_julia(stage)
        freed = max(before - bytes_in_use(), 0)
        stages[stage] += freed
        return ended > 0 or freed > 2**20

    climb("queues")
    climb("julia_minor")
    # A round may free only one link, and a tiny one, of a chain that runs through both heaps.
    for _ in range(_MOST_ROUNDS):
        climb("python")
        climb("queues")
        if not climb("julia_full"):
            break

    freed_bytes, before = sum(stages.values()), _held()
    in_julia("caches")  # a GPU package's pool, which torch cannot allocate from
    if readings.device_use():
        readings.accelerator().empty_cache()
    if pinned_cache:
        drop_idle_rings()
        readings.empty_pinned_cache()
    readings.trim_host()
    return Reclaimed(freed_bytes, stages | {"caches": max(before - _held(), 0)})
