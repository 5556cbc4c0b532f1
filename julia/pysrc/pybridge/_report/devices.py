"""Each device's totals, beside what the driver shows."""

import contextlib
import os
from typing import NamedTuple

from pybridge._governor import readings
from pybridge._report.census import Census


class DeviceUse(NamedTuple):
    """One device's totals, in bytes.

    Attributes:
        device: Its name, such as ``"cuda:0"``.
        in_use: On a device, what torch has allocated. On the CPU, the sum of the report's rows.
        held_by_julia: The part that Julia holds, garbage included.
        queued: The part that the next call to Julia will free.
        cached: On a device, what is free but kept by torch.
        rest: A device's context and other processes, or the rest of this process's resident size.
        other_processes: The part of `rest` that NVML attributes to them, with the `nvml` extra.
    """

    device: str
    in_use: int
    held_by_julia: int
    queued: int
    cached: int
    rest: int
    other_processes: int | None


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
