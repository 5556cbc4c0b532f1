"""How much memory this process may really have: of the host's, and of a device's."""

import importlib
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple


def psutil() -> Any:
    """Imported late, since a Julia that only exchanges tensors need not have it."""
    return importlib.import_module("psutil")


class Limit(NamedTuple):
    capacity: int
    room: int  # what is left of it


def host_limit() -> Limit:
    """The smallest capacity and the least room, which may be of different limits."""
    memory = psutil().virtual_memory()
    limits = [Limit(memory.total, memory.available), *cgroup_limits(), *_rlimits()]
    return Limit(min(x.capacity for x in limits), max(min(x.room for x in limits), 0))


def device_limit(reserved: int, free: int, total: int, fraction: float) -> tuple[int, int]:
    """The use at which torch's allocator fails, and the `fraction` of the device that is its."""
    capacity = int(total * fraction)
    return min(reserved + free, capacity), capacity


def shared_room() -> int:
    """What is left for a DataLoader's batches on Linux. A container may have only 64 MiB."""
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:
        return sys.maxsize


def _rlimits() -> Iterator[Limit]:
    if sys.platform == "linux":  # macOS does not enforce them
        import resource

        for kind, field in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
            soft = resource.getrlimit(kind)[0]
            if soft != resource.RLIM_INFINITY:
                yield Limit(soft, soft - getattr(psutil().Process().memory_info(), field))


# By version: the mount point, the files with the limit and the use, and the reclaimable cache.
_V2 = ("", "memory.max", "memory.current", "inactive_file")
_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def cgroup_limits(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> Iterator[Limit]:
    """The limits of this process's cgroup and of those above it."""
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, *files = _V1 if controllers else _V2
        path = Path(group.lstrip("/"))
        # In a container the group's own folder may be mounted as the root.
        for ancestor in (path, *path.parents):
            limit = _read_cgroup(root / mount / ancestor, *files)
            if limit is not None:
                yield limit


def _read_cgroup(folder: Path, limit_file: str, use_file: str, cache_key: str) -> Limit | None:
    try:
        capacity = int((folder / limit_file).read_text())
        used = int((folder / use_file).read_text())
    except (OSError, ValueError):  # no such group, or "max"
        return None
    try:
        words = (folder / "memory.stat").read_text().split()
        used -= int(words[words.index(cache_key) + 1])
    except (OSError, ValueError):
        pass
    return Limit(capacity, capacity - used)
