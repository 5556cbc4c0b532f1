"""Models whose garbage is mostly gradients, mostly activations, or next to nothing."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.models import workloads as published


class Workload(NamedTuple):
    model: nn.Module
    batch: Callable[[int], tuple[torch.Tensor, ...]]


def _weights() -> Workload:
    layers = [layer for _ in range(6) for layer in (nn.Linear(2048, 2048), nn.Tanh())]
    return Workload(nn.Sequential(*layers), lambda _: (torch.rand(8, 2048),))


def _activations() -> Workload:
    first, last = nn.Conv2d(16, 32, 3, padding=1), nn.Conv2d(32, 32, 1)
    return Workload(nn.Sequential(first, nn.ReLU(), last), lambda _: (torch.rand(8, 16, 128, 128),))


def _tiny() -> Workload:
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))
    return Workload(model, lambda _: (torch.rand(32, 16),))


class _Logits(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.inner(x).logits
        return logits


def build(name: str) -> Workload:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if name in published.WORKLOADS:
        workload = published.WORKLOADS[name](2)
        model = workload.load()
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()  # DLPack.jl refuses a mapped file's odd address
        return Workload(_Logits(model), workload.batch)
    return {"weights": _weights, "activations": _activations, "tiny": _tiny}[name]()
