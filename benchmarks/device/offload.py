"""What a step asks of a device. Counts are of the simulated one, as is all else with no GPU."""

import functools
import importlib
import math
import os
import shutil
import sys
import time
from typing import Any
from unittest import mock

import torch
from memory import MIB
from torch import nn

import pybridge
from benchmarks.children import ROOT
from benchmarks.device.workloads import (
    Rows,
    distilgpt2_shapes,
    medians,
    peak_of,
    seconds_of,
    stock,
    with_gradients,
)
from pybridge._memory.pipeline import BUCKET_BYTES, BUCKETS
from pybridge._optimizer.stepper import Step


def _simulated() -> Any:
    if not (sys.platform == "linux" and shutil.which("g++") and torch.__version__ >= "2.13"):
        print("the simulated device needs Linux, g++ and torch 2.13 or later.", file=sys.stderr)
        raise SystemExit
    sys.path.append(os.fspath(ROOT / "tests/support"))
    return importlib.import_module("simulated_device")


def accelerator_for(device: str) -> tuple[str, str]:
    """One to use, and the words for it."""
    return (_simulated().NAME, ", simulated") if device in ("cpu", "sim") else (device, "")


def _adamw(parameters: Any, **mode: bool) -> torch.optim.Optimizer:
    pybridge.include(ROOT / "examples/adamw.jl")
    return pybridge.JuliaOptimizer(parameters, pybridge.seval("adamw!"), **mode)


def _second_step(optimizer: torch.optim.Optimizer) -> Any:
    optimizer.step()
    with _simulated().counting() as seen:
        optimizer.step()
        torch.accelerator.synchronize()  # which shows any race
    seen.waits -= 1
    return seen


def copies(_device: str, scale: float) -> Rows:
    simulated, side = _simulated(), math.ceil(512 * math.sqrt(scale))
    parameters = with_gradients([(side, side)] * 100, simulated.NAME)
    seen = _second_step(_adamw(parameters))
    buckets = math.ceil(2 * sum(p.nbytes for p in parameters) / BUCKET_BYTES)
    work = "Default step, 100 tensors, simulated"
    yield f"{work}: blocking copies", str(seen.blocking_copies), "", seen.blocking_copies
    yield f"{work}: waits", str(seen.waits), f"{buckets} buckets", seen.waits / buckets
    yield f"{work}: races", str(seen.races), "", seen.races
    parameters = with_gradients(distilgpt2_shapes(scale), simulated.NAME)
    _second_step(_adamw(parameters))
    pinned, ring = simulated.pinned.peak / MIB, BUCKETS * BUCKET_BYTES / MIB
    work = "Pinned memory, for those and then distilgpt2's, simulated"
    yield work, f"{pinned:.0f} MiB", f"the ring, {ring:.0f} MiB", pinned / ring


def clipping(_device: str, _scale: float) -> Rows:
    parameters = with_gradients([(64, 64)] * 100, _simulated().NAME)
    waits = _second_step(stock(parameters, "OptimiserChain(ClipNorm(), Adam())")).waits
    yield "`ClipNorm` and Adam, `on_device`, 100 tensors, simulated: waits", str(waits), "", waits


def backward_peak(device: str, scale: float) -> Rows:
    (device, words), width = accelerator_for(device), math.ceil(512 * math.sqrt(scale))
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(100))).to(device)
    optimizer, x = _adamw(model.parameters(), in_backward=True), torch.ones(1, width, device=device)

    def train() -> None:
        for _ in range(3):
            model(x).sum().backward()
            optimizer.step()

    weights = sum(p.nbytes for p in model.parameters())
    peak = weights + peak_of(train, device) - peak_of(lambda: model(x), device)
    work = f"The device's peak with `in_backward`, less activations, 100 tensors{words}"
    yield work, f"{peak / MIB:.0f} MiB", f"weights, {weights / MIB:.0f} MiB", peak / weights


def host_adam(device: str, scale: float) -> Rows:
    """Only the host's updates are timed, which are real work whatever the device is."""
    (device, words), shapes = accelerator_for(device), distilgpt2_shapes(scale)
    staged = stock(with_gradients(shapes, device), "Adam()", on_device=False)
    in_place = stock(with_gradients(shapes, "cpu"), "Adam()", on_device=False)
    fused = torch.optim.Adam(with_gradients(shapes, "cpu"), fused=True)
    run, spent = Step.run, list[float]()

    def timed(*args: Any, **options: Any) -> None:
        started = time.perf_counter()
        run(*args, **options)
        spent.append(time.perf_counter() - started)

    def updates() -> float:
        spent.clear()
        with mock.patch.object(Step, "run", timed):
            staged.step()
        return sum(spent)

    timers = (functools.partial(seconds_of, x) for x in (in_place, fused))
    *ours, theirs = medians(updates, *timers, turns=21)
    for ms, where in zip(ours, (f"staged buckets{words}", "the CPU's own tensors"), strict=True):
        work = f"The host's Adam, distilgpt2's 76 tensors, on {where}"
        yield work, f"{ms:.3g} ms", f"fused, {theirs:.3g} ms", ms / theirs
