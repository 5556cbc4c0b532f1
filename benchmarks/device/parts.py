"""One part of the device benchmark: parts.py <module.name> <device> <scale>. It prints JSON."""

import functools
import importlib
import json
import math
import sys
from pathlib import Path
from typing import Any

import torch
from memory import MIB
from torch import nn

import pybridge
from benchmarks.children import ROOT
from benchmarks.device.small_step import measure
from benchmarks.device.workloads import (
    TURNS,
    Rows,
    Shapes,
    distilgpt2_shapes,
    medians,
    peak_of,
    seconds_of,
    stock,
    with_gradients,
)
from benchmarks.models.__main__ import race

FLOATS = 20_000_000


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
    yield f"{count} settings of every rule, 20 steps", "worst error", "`Array`", distances[worst]
    # This tells whose rounding the difference is.
    from_wide = distance(worst, device, side, pybridge.seval("Float64"))
    yield "The worst of those", "error", "`Array{Float64}`", from_wide


def speed(device: str, scale: float) -> Rows:
    flat: tuple[str, Shapes] = "20 million floats", [(math.ceil(FLOATS * scale),)]
    for name, option in (("Adam", "fused"), ("RAdam", "foreach"), ("NAdam", "foreach")):
        for what, shapes in (flat, ("distilgpt2's 76 tensors", distilgpt2_shapes(scale))):
            ours = stock(with_gradients(shapes, device), f"{name}()")
            theirs = getattr(torch.optim, name)(with_gradients(shapes, device), **{option: True})
            timers = (functools.partial(seconds_of, x) for x in (ours, theirs))
            a, b = medians(*timers, turns=TURNS if name == "Adam" else TURNS // 3)
            yield f"{name}, {what}", f"{a:.3g} ms", f"{option}, {b:.3g} ms", a / b


def temporaries(device: str, scale: float, how: str = "fused") -> Rows:
    parameters, peaks = with_gradients([(math.ceil(FLOATS * scale),)], device), {}
    # All but Adam make whole arrays, or reduce one.
    for rule in [
        "Adam()",
        "Nesterov()",
        "AdaDelta()",
        "OAdam()",
        "Rprop()",
        "OptimiserChain(ClipNorm(),Adam())",
    ]:
        optimizer = stock(parameters, rule)
        for _ in range(3):
            optimizer.step()
        peaks[rule] = peak_of(optimizer.step, device)
    peak, whole = max(peaks.values()), parameters[0].nbytes
    work = f"Temporaries, {how}, worst of {len(peaks)} rules"
    yield work, f"{peak / MIB:.1f} MiB", f"weights, {whole / MIB:.0f} MiB", peak / whole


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
        peaks[way] = max(1, peak_of(functools.partial(train, way, 48), device))
        torch.testing.assert_close(losses[way], losses["torch"], rtol=1e-4, atol=0)
    for way in ("device", "host"):
        work = f"Peak of 48 layers, `in_backward`, state on the {way}"
        ours, theirs = (f"{peaks[name] / MIB:.0f} MiB" for name in (way, "torch"))
        yield work, ours, f"fused Adam, {theirs}", peaks[way] / peaks["torch"]


def small_step(device: str, scale: float) -> Rows:
    ours, theirs = measure(device, scale)
    peer = f"fused Adam, {1e6 * theirs:.0f} µs"
    yield "A tiny MLP's step, loop in Julia", f"{1e6 * ours:.0f} µs", peer, ours / theirs


def vit_peak(_device: str, _scale: float) -> Rows:
    """On the CPU, by the method of `benchmarks.models`."""
    readings = race("vit", 3, 1, ("torch", "JuliaOptimizer"))
    ours, theirs = (readings[way][-1].peak / MIB for way in ("JuliaOptimizer", "torch"))
    work = "Peak of pretrained ViT-base on the CPU, first step included"
    yield work, f"{ours:.0f} MiB", f"AdamW, {theirs:.0f} MiB", ours / theirs


eager_temporaries = functools.partial(temporaries, how="eager")

if __name__ == "__main__":
    module, _, name = sys.argv[1].partition(".")
    part = getattr(importlib.import_module(f"benchmarks.device.{module}"), name)
    for row in part(sys.argv[2], float(sys.argv[3])):
        print(json.dumps(row), flush=True)
