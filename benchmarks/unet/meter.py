"""Measuring a run whose gradients come from PyTorch. `lux.jl` follows the same steps."""

import gc
import json
import time
from typing import Any

import torch
from memory import peak_bytes, reset_peak, resident_bytes
from torch import nn

from benchmarks.unet.model import Job, loss
from pybridge._governor.readings import trim_host


def say(**facts: Any) -> None:
    """Tell the parent process."""
    for name, value in facts.items():
        print(f"{name}={json.dumps(value)}", flush=True)


class Meter:
    """Made after the warm-up, with the model and the batch in memory."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._on_host = job.device.type == "cpu"
        gc.collect()
        trim_host()
        reset_peak() if self._on_host else torch.accelerator.reset_peak_memory_stats()
        self._baseline = resident_bytes() if self._on_host else torch.accelerator.memory_allocated()
        self._started = time.perf_counter()

    def stepped(self, value: float) -> None:
        if not self._on_host:
            torch.accelerator.synchronize()
        say(step=[value, time.perf_counter() - self._started])
        self._started = time.perf_counter()

    def finish(self, model: nn.Module, batch: tuple[torch.Tensor, ...], other_bytes: float) -> None:
        """`other_bytes` are what a step allocates outside torch's forward and backward passes."""
        peak = peak_bytes() if self._on_host else torch.accelerator.max_memory_allocated()
        say(baseline=self._baseline, peak=peak - self._baseline)
        sizes, kept, dtypes = self._trace(model, batch)
        say(
            kept=kept,
            allocated=sum(sizes) + other_bytes,
            largest=max(sizes),
            float32=dtypes <= {torch.float32, torch.int64},  # pooling keeps its indices
            versions=f"torch {torch.__version__}",
            threads=torch.get_num_threads(),
            backend=self._backend(model, batch[0]),
        )

    def _trace(
        self, model: nn.Module, batch: tuple[torch.Tensor, ...]
    ) -> tuple[list[int], int, set[torch.dtype]]:
        """One more pass: each allocation's size, the bytes kept for backward, and the dtypes."""
        saved: dict[int, int] = {}
        dtypes = {p.dtype for p in model.parameters()}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            dtypes.add(tensor.dtype)
            return tensor.detach()

        with torch.profiler.profile(profile_memory=True) as profile:
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                value = loss(model, *batch)
            value.backward()
        for tensor in (*model.parameters(), *batch):
            saved.pop(tensor.untyped_storage().data_ptr(), None)
        events = profile.profiler.kineto_results.events()
        sizes = [
            event.nbytes()
            for event in events
            if event.name() == "[memory]" and event.nbytes() > 0
            if (event.device_type().name == "CPU") == self._on_host
        ]
        return sizes, sum(saved.values()), dtypes | {value.dtype}

    @staticmethod
    def _backend(model: nn.Module, scan: torch.Tensor) -> str:
        """What torch chooses for the convolutions at full resolution."""
        names = set()
        for layer in [m for m in model.modules() if isinstance(m, nn.Conv3d)][:2]:
            x = scan.expand(-1, layer.in_channels, -1, -1, -1)
            chosen = torch._C._select_conv_backend(
                x, layer.weight, layer.bias, [1] * 3, [1] * 3, [1] * 3, False, [0] * 3, 1
            )
            names.add(chosen.name)
        return " and ".join(sorted(names))
