"""`master_bits=24, state_bits=8`: bytes for each parameter, and the time of a step."""

import functools
import importlib
import io
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import pybridge
from benchmarks.children import ROOT
from benchmarks.device.offload import accelerator_for
from benchmarks.device.workloads import (
    Rows,
    Shapes,
    distilgpt2_shapes,
    medians,
    peak_of,
    seconds_of,
)
from pybridge._kernels import compact

Make = Callable[[Any], torch.optim.Optimizer]


def compact_adamw(parameters: Any, **mode: bool) -> torch.optim.Optimizer:
    pybridge.include(ROOT / "examples/adamw.jl")
    options: dict[str, Any] = {"master_bits": 24, "state_bits": 8, "lr": 1e-3, **mode}
    return pybridge.JuliaOptimizer(parameters, pybridge.seval("adamw!"), on_device=True, **options)


def _bytes_each(shapes: Shapes, device: str, dtype: torch.dtype, make: Make) -> tuple[float, float]:
    """At the peak of the first two steps, and in the checkpoint with the weights.

    Each gradient is made in its turn during backward, and there is no activation.
    """
    checkpoint = io.BytesIO()

    def train() -> None:
        parameters = [nn.Parameter(torch.randn(x, dtype=dtype).to(device)) for x in shapes]
        optimizer = make(parameters)
        for _ in range(2):
            optimizer.zero_grad()
            torch.stack([p.sum() for p in parameters]).sum().backward()
            optimizer.step()
        torch.save((parameters, optimizer.state_dict()), checkpoint)

    count = sum(map(math.prod, shapes))
    return peak_of(train, device) / count, checkpoint.tell() / count


def few_bits_memory(device: str, scale: float) -> Rows:
    (device, words), width = accelerator_for(device), 64 * math.ceil(8 * math.sqrt(scale))
    models: dict[str, Shapes] = {"100 equal layers": [(width, width)] * 100}
    models["distilgpt2's tensors"] = distilgpt2_shapes(scale)
    for name, shapes in models.items():
        torchs = functools.partial(torch.optim.AdamW, foreach=False)
        theirs, their_file = _bytes_each(shapes, device, torch.float32, torchs)
        for in_backward in (False, True):
            make = functools.partial(compact_adamw, in_backward=in_backward)
            ours, our_file = _bytes_each(shapes, device, torch.bfloat16, make)
            work = f"Bytes a parameter, {name}{', `in_backward`' * in_backward}{words}"
            yield work, f"{ours:.2f}", f"float32 AdamW, {theirs:.2f}", ours
        work = f"Bytes a parameter in the checkpoint, with the weights, {name}"
        yield work, f"{our_file:.2f}", f"float32 AdamW, {their_file:.2f}", our_file


class _ByHand(torch.optim.Optimizer):
    """The same formula and the same formats, as one function of torch's for each tensor."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        super().__init__(parameters, {})
        self._steps, self._update = 0, torch.compile(self._formula, dynamic=False, fullgraph=True)
        for p in parameters:
            codes = [
                torch.zeros_like(p, dtype=torch.int8).view(-1, compact.BLOCK) for _ in range(3)
            ]
            scales = [p.new_zeros((len(codes[0]), 1), dtype=torch.float32) for _ in range(2)]
            self.state[p] = {"tensors": [*codes, *scales]}

    @staticmethod
    def _formula(high: torch.Tensor, gradient: torch.Tensor, *rest: torch.Tensor) -> None:
        low, mean, square, mean_scales, square_scales, (rate, correction, threshold) = rest
        x, g = compact.from_weights(high, low), gradient.float()
        m = compact.from_blocks(mean, mean_scales)
        m = m + 0.1 * (g - m)
        v = 0.999 * compact.from_blocks(square, square_scales) + 0.001 * g * g
        x = (1 - 1e-5) * x - rate * m / (v.sqrt() / correction + 1e-8)
        new = [*compact.to_weights(x, high, low, threshold)]
        new += compact.to_blocks(m, mean, mean_scales, threshold)
        new += compact.to_blocks(v, square, square_scales, threshold)
        for target, value in zip(
            (high, low, mean, mean_scales, square, square_scales), new, strict=True
        ):
            target.copy_(value)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        t = self._steps = self._steps + 1
        numbers = [1e-3 / (1 - 0.9**t), math.sqrt(1 - 0.999**t), t * 0.618 % 1]
        for p in self.param_groups[0]["params"]:
            rows = (x.view(-1, compact.BLOCK) for x in (p.detach(), p.grad))
            self._update(*rows, *self.state[p]["tensors"], torch.tensor(numbers, device=p.device))


def few_bits_speed(device: str, scale: float) -> Rows:
    if device == "sim":
        print("Inductor writes no code for the simulated device.", file=sys.stderr)
        return
    width = 64 * math.ceil(16 * math.sqrt(scale))

    def parameters() -> list[torch.Tensor]:
        found = [
            nn.Parameter(torch.randn(width, width, device=device).bfloat16()) for _ in range(20)
        ]
        for parameter in found:
            parameter.grad = torch.randn_like(parameter)
        return list(found)

    peers: dict[str, torch.optim.Optimizer] = {"by hand": _ByHand(parameters())}
    try:
        peers["torchao's AdamW8bit"] = importlib.import_module("torchao.optim").AdamW8bit(
            parameters()
        )
    except ImportError:
        print("torchao is not installed.", file=sys.stderr)
    optimizers = compact_adamw(parameters()), *peers.values()
    ours, *theirs = medians(*(functools.partial(seconds_of, x) for x in optimizers), turns=21)
    for name, ms in zip(peers, theirs, strict=True):
        work = f"Compact AdamW, 20 tensors of {width}²"
        yield work, f"{ours:.3g} ms", f"{name}, {ms:.3g} ms", ours / ms
