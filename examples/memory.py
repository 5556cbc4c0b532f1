"""The resident size of this process, now and at its peak."""

import contextlib
import sys
from pathlib import Path

import psutil

MIB = 2**20


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def reset_peak() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_bytes() -> int:
    """The largest resident size: since `reset_peak` on Linux, since the start elsewhere."""
    if sys.platform == "linux":
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
