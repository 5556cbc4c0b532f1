"""The models that are trained, and the meter that both languages' loops report to."""

import gc
import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from memory import MIB, peak_bytes, reset_peak, resident_bytes
from torch import nn
from torch.nn import functional

import pybridge

RATE = 0.01


@dataclass
class Workload:
    model: Callable[[torch.Tensor], torch.Tensor]
    parameters: list[torch.Tensor]
    input_shape: tuple[int, ...]
    target_shape: tuple[int, ...]


def _conv_net() -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(12, 32, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 32, 1),
        nn.ReLU(),
        nn.Conv2d(32, 12, 1),
    )


def build(name: str) -> Workload:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if name == "mlp":
        net = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))
        return Workload(net, list(net.parameters()), (32, 16), (32, 1))
    net = _conv_net()
    weights: list[Any] = list(net.parameters())

    def no_module(x: torch.Tensor) -> torch.Tensor:
        x = functional.conv2d(x, weights[0], weights[1], padding=1).relu()
        return functional.conv2d(functional.conv2d(x, *weights[2:4]).relu(), *weights[4:6])

    model: Any = no_module if name == "functional" else net
    shape = (4, 12, 128, 128)  # 3 MiB each for the input, the output and the target
    return Workload(torch.compile(model) if name == "compiled" else model, weights, shape, shape)


class Meter:
    """Made once the model and the runtimes are warm. A loop calls `tick` after each tenth."""

    def __init__(self) -> None:
        pybridge.reclaim()  # so that the baseline holds nothing of the warm-up
        self._baseline = resident_bytes()
        self._peaks: list[float] = []
        self._python_gc_seconds = 0.0
        gc.callbacks.append(self._time_collection)
        reset_peak()
        print("ready", flush=True)
        sys.stdin.readline()  # until the other ways are ready too
        self.start_clock()

    def start_clock(self) -> None:
        self._python_gc_seconds = 0.0
        self._started, self._started_cpu = time.perf_counter(), time.process_time()

    def _time_collection(self, phase: str, _info: object) -> None:
        self._python_gc_seconds += time.perf_counter() * (-1 if phase == "start" else 1)

    def tick(self) -> None:
        self._peaks.append((peak_bytes() - self._baseline) / MIB)
        reset_peak()

    def runs_away(self) -> bool:
        """Whether the peak has risen by a gigabyte since the first tick."""
        return self._peaks[-1] > self._peaks[0] + 1024

    def report(self, steps: int, loss: float, julia_gc_seconds: float = 0, **more: int) -> None:
        seconds = time.perf_counter() - self._started
        result = {
            "steps": steps,
            "loss": loss,
            "step_ms": 1000 * (time.process_time() - self._started_cpu) / steps,
            "baseline_mib": self._baseline / MIB,
            "peaks_mib": self._peaks,
            "collector_share": (julia_gc_seconds + self._python_gc_seconds) / seconds,
        }
        print(json.dumps(result | more), flush=True)
