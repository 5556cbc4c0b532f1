"""How much memory is in use, on the host and on each device. Nothing here starts a device."""

import ctypes
import functools
import os
import re
import sys
import time
from collections.abc import Callable
from typing import Any

from pybridge import _torch_private as private
from pybridge._governor.limits import device_limit, host_limit, psutil, shared_room
from pybridge._governor.policy import Reading

_LIMIT_LIFETIME = 0.25  # seconds; a limit costs far more to read than the use does
_SHARED = "host (shared)"
_libc: Any = ctypes.CDLL(None) if sys.platform == "linux" else None


class _MallocInfo(ctypes.Structure):
    _fields_ = (
        ("_before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("_between", ctypes.c_size_t * 2),
        ("in_heaps", ctypes.c_size_t),
        ("_after", ctypes.c_size_t * 2),
    )


if hasattr(_libc, "mallinfo2"):
    _libc.mallinfo2.restype = _MallocInfo


def loaded_torch() -> Any:
    """torch, if the program has imported it."""
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "accelerator") else None


def resident_bytes() -> int:
    return int(psutil().Process().memory_info().rss)


def shared_bytes() -> int:
    """The shared pages that this process has touched, such as a DataLoader worker's batches."""
    try:
        with open("/proc/self/status", "rb", buffering=0) as file:
            found = re.search(rb"\nRssShmem:\s*(\d+)", file.read(2**14))
    except OSError:  # not Linux
        return 0
    return 1024 * int(found[1]) if found else 0


def _allocated_bytes() -> int:
    info = _libc.mallinfo2()
    return int(info.mapped + info.in_heaps)


@functools.cache
def _malloc_sees(allocate: Callable[[int], object]) -> bool:
    """Whether glibc's count covers an allocator. Under jemalloc or mimalloc it does not."""
    if not hasattr(_libc, "mallinfo2"):
        return False
    size = 2**22
    before = _allocated_bytes()
    _block = allocate(size)
    return _allocated_bytes() - before > size // 2


def host_use(shared: int) -> tuple[int, bool]:
    """Bytes allocated or `shared`, and True; or resident size, which does not fall on a free."""
    torch = loaded_torch()
    allocate = torch.UntypedStorage if torch else bytes
    if _malloc_sees(allocate):
        return _allocated_bytes() + shared, True
    return resident_bytes(), False


def trim_host() -> None:
    """Give the C allocator's free pages back to the system."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


@functools.cache
def keep_freed_pages() -> None:
    """Stop glibc from returning each burst of collected garbage to the system.

    The next step would fault those pages in again, at up to a fifth of its time. The settings of a
    user who has tuned malloc are left alone.
    """
    tuned = any(name.startswith("MALLOC_") and name != "MALLOC_PERTURB_" for name in os.environ)
    if (
        hasattr(_libc, "mallinfo2")
        and not tuned
        and "malloc" not in os.getenv("GLIBC_TUNABLES", "")
    ):
        trim_threshold, mmap_threshold = -1, -3
        _libc.mallopt(trim_threshold, 2**28)
        # Setting one freezes the other, so put it where glibc would have raised it to.
        _libc.mallopt(mmap_threshold, 2**25)


def accelerator() -> Any:
    """The module, such as ``torch.cuda``, of the kind of device that torch has started, or None.

    It has had the memory functions for longer than ``torch.accelerator``.
    """
    torch = loaded_torch()
    try:
        kind = torch and torch.accelerator.current_accelerator()
        module = kind and torch.get_device_module(kind)
        if kind and kind.type == "mps":  # its own functions would all start Metal
            return (
                module
                if private.has_started_allocator and private.has_started_allocator()
                else None
            )
        return module if module and module.is_initialized() else None
    except (AttributeError, RuntimeError):  # there is none, or this torch cannot say
        return None


def device_use() -> dict[int, tuple[int, int]]:
    """Bytes allocated and reserved, on each device where torch has reserved any."""
    module = accelerator()
    if hasattr(module, "driver_allocated_memory"):
        return {0: (module.current_allocated_memory(), module.driver_allocated_memory())}
    if not hasattr(module, "mem_get_info"):
        return {}
    try:
        stats = [module.memory_stats(index) for index in range(module.device_count())]
    except (AttributeError, RuntimeError):  # not every device's allocator keeps counts
        return {}
    return {
        index: (counts["allocated_bytes.all.current"], counts["reserved_bytes.all.current"])
        for index, counts in enumerate(stats)
        if counts.get("reserved_bytes.all.current")
    }


def free_and_total(index: int) -> tuple[int, int]:
    """What the driver says of a device in `device_use`."""
    module = accelerator()
    if hasattr(module, "driver_allocated_memory"):
        total = module.recommended_max_memory()
        return max(total - module.driver_allocated_memory(), 0), total
    free, total = module.mem_get_info(index)
    return free, total


def room_on(device: Any) -> int:
    """The bytes that torch could yet allocate there, as far as its driver tells."""
    if device.type == "cpu":
        return host_limit()[1]
    if (index := device.index or 0) not in (use := device_use()):
        return sys.maxsize
    allocated, reserved = use[index]
    return device_limit(reserved, *free_and_total(index), _allowed_fraction(index))[0] - allocated


def _allowed_fraction(index: int) -> float:
    read = getattr(accelerator(), "get_per_process_memory_fraction", None)
    return float(read(index)) if read else 1.0


def pinned_bytes() -> int:
    """torch's page-locked blocks, the cached ones too: before 2.13 it miscounts those in use."""
    read = getattr(accelerator(), "host_memory_stats_as_nested_dict", None)
    return int(read().get("allocated_bytes", {}).get("current", 0)) if read else 0


def empty_pinned_cache() -> None:
    if pinned_bytes():
        torch = loaded_torch()
        (getattr(torch.accelerator, "empty_host_cache", None) or private.empty_host_cache)()


class Gauges:
    """Reads every pool. A pool's name changes if its unit does."""

    def __init__(self) -> None:
        self._limits: dict[str, tuple[int, int]] = {}
        self._expiry = 0.0

    def read(self) -> dict[str, Reading]:
        now = time.monotonic()
        if now >= self._expiry:
            self._limits.clear()
            self._expiry = now + _LIMIT_LIFETIME

        shared, pinned = shared_bytes(), pinned_bytes()
        used, exact = host_use(shared)
        # Each pool's use, and whether that falls on a free. The parts get readings of their own
        # because shared memory has a lower limit, and the pinned cache hides a free.
        pools = {"host" if exact else "host (resident)": (used, exact)}
        if shared:
            pools[_SHARED] = shared, True
        if pinned:
            pools["host (pinned)"] = pinned, False
        if not pools.keys() <= self._limits.keys():
            capacity, room = host_limit()
            for name, (used, _) in pools.items():
                left = min(room, shared_room()) if name == _SHARED else room
                self._limits[name] = used + left, capacity
        readings = {
            name: Reading(used, *self._limits[name], exact) for name, (used, exact) in pools.items()
        }

        for index, (allocated, reserved) in device_use().items():
            name = f"device {index}"
            if name not in self._limits:
                fraction = _allowed_fraction(index)
                self._limits[name] = device_limit(reserved, *free_and_total(index), fraction)
            readings[name] = Reading(allocated, *self._limits[name])
        return readings
