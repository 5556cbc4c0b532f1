"""One part of the device benchmark: parts.py <name> <device> <scale>. It prints rows of JSON."""

import functools
import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from memory import MIB, peak_bytes, reset_peak, resident_bytes
from torch import nn

import pybridge
from benchmarks.children import ROOT
from benchmarks.device.small_step import measure

Rows = Iterator[tuple[str, str, str, float, float]]  # work, ours, the peer, result, target
Shapes = list[tuple[int, ...]]

FLOATS = 20_000_000
TURNS = 41


def _parameters(shapes: Shapes, device: str) -> list[torch.Tensor]:
    torch.manual_seed(0)
    parameters = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def _optimizer(parameters: Any, rule: str) -> torch.optim.Optimizer:
    rule = pybridge.seval(f"using Optimisers; {rule}")
    return pybridge.JuliaOptimizer(parameters, rule, on_device=True)


def _distilgpt2(scale: float) -> Shapes:
    width = max(1, round(768 * math.sqrt(scale)))
    layers = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = [*layers, *((n,) for _, n in layers), *[(width,)] * 4]
    return [
        (math.ceil(50257 * math.sqrt(scale)), width),
        (1024, width),
        *block * 6,
        *[(width,)] * 2,
    ]


def _peak(work: Callable[[], object], device: str) -> int:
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


def rules(device: str, scale: float) -> Rows:
    pybridge.include(Path(__file__).with_name("rules.jl"))
    side = math.ceil(256 * math.sqrt(scale))  # at full size, large enough to be compiled
    distance = pybridge.seval("""
        function (i, device, side, Reference = Float32)
            there(A) = PyBridge.TorchArray(lend(copy(A)).to(device))
            return distance_from_array(RULES[i], there, Float32, (side, side); Reference)
        end""")
    count = pybridge.seval("length(RULES)")
    distances = {i: distance(i, device, side) for i in range(1, count + 1)}
    worst = max(distances, key=lambda i: math.inf if math.isnan(distances[i]) else distances[i])
    yield (
        f"{count} settings of every rule, 20 steps",
        "worst error",
        "`Array`",
        distances[worst],
        1e-5,
    )
    # This tells whose rounding the difference is.
    from_wide = distance(worst, device, side, pybridge.seval("Float64"))
    yield "The worst of those", "error", "`Array{Float64}`", from_wide, 1e-5


def speed(device: str, scale: float) -> Rows:
    flat: tuple[str, Shapes] = "20 million floats", [(math.ceil(FLOATS * scale),)]
    for name, option, target in (
        ("Adam", "fused", 1.25),
        ("RAdam", "foreach", 0.4),
        ("NAdam", "foreach", 0.4),
    ):
        for what, shapes in (flat, ("distilgpt2's 76 tensors", _distilgpt2(scale))):
            ours = _optimizer(_parameters(shapes, device), f"{name}()")
            theirs = getattr(torch.optim, name)(_parameters(shapes, device), **{option: True})
            seconds: tuple[list[float], ...] = ([], [])
            for _ in range(TURNS if name == "Adam" else TURNS // 3):
                for times, optimizer in zip(seconds, (ours, theirs), strict=True):
                    started = time.perf_counter()
                    optimizer.step()
                    torch.get_device_module(device).synchronize()
                    times.append(time.perf_counter() - started)
            a, b = (statistics.median(times[6:]) for times in seconds)  # RAdam changes at step 5
            yield (
                f"{name}, {what}",
                f"{1e3 * a:.3g} ms",
                f"{option}, {1e3 * b:.3g} ms",
                a / b,
                target,
            )


def temporaries(device: str, scale: float, how: str = "fused") -> Rows:
    parameters, peaks = _parameters([(math.ceil(FLOATS * scale),)], device), {}
    # All but Adam make whole arrays, or reduce one.
    for rule in [
        "Adam()",
        "Nesterov()",
        "AdaDelta()",
        "OAdam()",
        "Rprop()",
        "OptimiserChain(ClipNorm(),Adam())",
    ]:
        optimizer = _optimizer(parameters, rule)
        for _ in range(3):
            optimizer.step()
        peaks[rule] = _peak(optimizer.step, device)
    peak, whole = max(peaks.values()), parameters[0].nbytes
    work = f"Temporaries, {how}, worst of {len(peaks)} rules"
    yield work, f"{peak / MIB:.1f} MiB", f"weights, {whole / MIB:.0f} MiB", peak / whole, 0.05


def in_backward(device: str, scale: float) -> Rows:
    pybridge.include(ROOT / "examples/adamw.jl")
    width, losses = math.ceil(1024 * math.sqrt(scale)), {}

    def train(way: str, layers: int) -> None:
        torch.manual_seed(0)
        blocks = (
            nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(layers)
        )
        model, x = nn.Sequential(*blocks).to(device), torch.randn(16, width, device=device)
        optimizer: torch.optim.Optimizer
        if way == "torch":  # the fused one has no temporaries
            optimizer = torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)
        else:
            options: Any = {"in_backward": True, "on_device": way == "device", "lr": 1e-5}
            rule = pybridge.seval("adamw!")
            optimizer = pybridge.JuliaOptimizer(model.parameters(), rule, weight_decay=0, **options)
        losses[way] = found = list[float]()
        for _ in range(5):
            optimizer.zero_grad()
            loss = (model(x) - x).square().mean()
            loss.backward()
            optimizer.step()
            found.append(loss.item())

    peaks = {}
    for way in ("torch", "device", "host"):
        train(way, 2)  # which loads and compiles
        peaks[way] = max(1, _peak(functools.partial(train, way, 48), device))
        torch.testing.assert_close(losses[way], losses["torch"], rtol=1e-4, atol=0)
    for way in ("device", "host"):
        work = f"Peak of 48 layers, `in_backward`, state on the {way}"
        ours, theirs = (f"{peaks[name] / MIB:.0f} MiB" for name in (way, "torch"))
        yield work, ours, f"fused Adam, {theirs}", peaks[way] / peaks["torch"], 0.8


def small_step(device: str, scale: float) -> Rows:
    ours, theirs = measure(device, scale)
    peer = f"fused Adam, {1e6 * theirs:.0f} µs"
    yield "A tiny MLP's step, loop in Julia", f"{1e6 * ours:.0f} µs", peer, ours / theirs, 0.85


eager_temporaries = functools.partial(temporaries, how="eager")

if __name__ == "__main__":
    for row in globals()[sys.argv[1]](sys.argv[2], float(sys.argv[3])):
        print(json.dumps(row), flush=True)
