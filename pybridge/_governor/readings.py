"""How much memory is in use, on the host and on each device. Nothing here starts a device."""

import ctypes
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil

from pybridge._governor.limits import host_limit
from pybridge._governor.policy import Reading

_LIMIT_LIFETIME = 0.25  # seconds; a limit costs far more to read than the use does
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
    return psutil.Process().memory_info().rss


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


def host_signal() -> Callable[[], int]:
    """Bytes allocated if they can be counted, because resident size does not fall on a free."""
    torch = loaded_torch()
    allocate = torch.UntypedStorage if torch else bytes
    return _allocated_bytes if _malloc_sees(allocate) else resident_bytes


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
    except RuntimeError:  # how torch 2.6 says that there is none
        return None
    module = kind and torch.get_device_module(kind)
    started = getattr(module, "is_initialized", None)
    return module if started and started() else None


def device_use() -> dict[int, tuple[int, int]]:
    """Bytes allocated and reserved, on each device where torch has reserved any."""
    module = accelerator()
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

        signal = host_signal()
        used, exact = signal(), signal is not resident_bytes
        name = "host" if exact else "host (resident)"
        if name not in self._limits:
            capacity, room = host_limit()
            self._limits[name] = used + room, capacity
        readings = {name: Reading(used, *self._limits[name], exact)}

        for index, (allocated, reserved) in device_use().items():
            name = f"device {index}"
            if name not in self._limits:
                free, total = accelerator().mem_get_info(index)
                self._limits[name] = reserved + free, total
            readings[name] = Reading(allocated, *self._limits[name])
        return readings
