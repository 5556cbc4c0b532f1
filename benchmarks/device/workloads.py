"""The tensors and optimisers that the parts share, and how they are measured."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from memory import peak_bytes, reset_peak, resident_bytes

import pybridge

Rows = Iterator[tuple[str, str, str, float]]  # work, ours, the peer, result
Shapes = list[tuple[int, ...]]

TURNS = 41


def with_gradients(shapes: Shapes, device: str) -> list[torch.Tensor]:
    torch.manual_seed(0)
    parameters = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def stock(parameters: Any, rule: str, *, on_device: bool = True) -> torch.optim.Optimizer:
    rule = pybridge.seval(f"using Optimisers; {rule}")
    return pybridge.JuliaOptimizer(parameters, rule, on_device=on_device)


def distilgpt2_shapes(scale: float) -> Shapes:
    width = max(1, round(768 * math.sqrt(scale)))
    layers = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = [*layers, *((n,) for _, n in layers), *[(width,)] * 4]
    return [
        (math.ceil(50257 * math.sqrt(scale)), width),
        (1024, width),
        *block * 6,
        *[(width,)] * 2,
    ]


def peak_of(work: Callable[[], object], device: str) -> int:
    """The most bytes that `work` adds: resident on the CPU, and allocated on a device."""
    pybridge.reclaim()
    if device == "cpu":
        reset_peak()
        before = resident_bytes()
        work()
        return peak_bytes() - before
    module = torch.get_device_module(device)
    module.reset_peak_memory_stats(device)
    before = module.memory_allocated(device)
    work()
    return int(module.max_memory_allocated(device) - before)


def seconds_of(optimizer: torch.optim.Optimizer) -> float:
    device = optimizer.param_groups[0]["params"][0].device
    started = time.perf_counter()
    optimizer.step()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - started


def medians(*timers: Callable[[], float], turns: int = TURNS, unused: int = 6) -> list[float]:
    """In milliseconds, taken in turns. The first few compile, and RAdam changes at its fifth."""
    rounds = [[timer() for timer in timers] for _ in range(turns)]
    return [1e3 * statistics.median(seconds) for seconds in zip(*rounds[unused:], strict=True)]
