"""Each device's totals, beside what the driver shows."""

import contextlib
import os
from typing import NamedTuple

from pybridge._governor import readings
from pybridge._report.census import Census


class DeviceUse(NamedTuple):
    """Bytes. `held_by_julia` and `queued` are parts of `in_use`."""

    device: str
    in_use: int
    held_by_julia: int
    queued: int
    cached: int
    rest: int  # on the host, of this process; on a device, the context and other processes
    other_processes: int | None  # the part of `rest` that NVML attributes to them


def device_uses(census: Census) -> list[DeviceUse]:
    def row(name: str, in_use: int, cached: int, rest: int, others: int | None) -> DeviceUse:
        julia, queued = census.held_by_julia.get(name, 0), census.queued.get(name, 0)
        return DeviceUse(name, in_use, julia, queued, cached, max(rest, 0), others)

    on_host = sum(account.nbytes for account in census.accounts if account.device == "cpu")
    rows = [row("cpu", on_host, 0, readings.resident_bytes() - on_host, None)]
    for index, (allocated, reserved) in readings.device_use().items():
        kind = readings.loaded_torch().accelerator.current_accelerator().type
        free, total = readings.free_and_total(index)
        others = _other_processes(index) if kind == "cuda" else None
        rest = total - free - reserved
        rows.append(row(f"{kind}:{index}", allocated, reserved - allocated, rest, others))
    return rows


def _other_processes(index: int) -> int | None:
    try:
        import pynvml
    except ImportError:
        return None
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            # By UUID, since CUDA_VISIBLE_DEVICES renumbers the devices for torch alone.
            uuid = readings.loaded_torch().cuda.get_device_properties(index).uuid
            device = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(device)
        finally:
            pynvml.nvmlShutdown()
        if any(process.pid == os.getpid() for process in processes):  # not so in a container
            return sum(p.usedGpuMemory or 0 for p in processes if p.pid != os.getpid())
    return None
