"""One run driven from Python: `python -m benchmarks.unet.pytorch JOB`."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import pybridge
from benchmarks.children import ROOT
from benchmarks.unet.meter import Meter, say
from benchmarks.unet.model import Job, loss

Step = Callable[..., float]


def torch_step(model: nn.Module, rate: float, *, fused: bool = False) -> Step:
    adam = torch.optim.Adam(model.parameters(), lr=rate, fused=fused)

    def step(*batch: Any) -> float:
        adam.zero_grad()
        value = loss(model, *batch)
        value.backward()
        adam.step()
        return value.item()

    return step


def bridge_step(model: nn.Module, rate: float) -> Step:
    objective = pybridge.Objective(model, loss)
    update = pybridge.seval("adam_for")(objective, rate)

    def step(*batch: Any) -> float:
        value = objective(*batch)
        update()
        return value

    return step


def main(job: Job) -> None:
    bridged = job.settings["way"] == "pybridge"
    new_step: Callable[[nn.Module, float], Step] = bridge_step if bridged else torch_step
    julia_bytes: Callable[[], int] = int
    if bridged:
        pybridge.include(ROOT / "examples/adam.jl")
        julia_bytes = pybridge.seval("Base.gc_bytes")
    new_step(job.model(), 0.0)(*job.smallest_batch())
    model, batch = job.model(), job.batch()
    step = new_step(model, job.settings["rate"])
    if bridged:
        pybridge.reclaim()
    before, meter = julia_bytes(), Meter(job)
    for _ in range(job.settings["steps"]):
        meter.stepped(step(*batch))
    meter.finish(model, batch, (julia_bytes() - before) / job.settings["steps"])
    if bridged:
        say(versions=f"torch {torch.__version__}, Julia {pybridge.seval('string(VERSION)')}")


if __name__ == "__main__":
    try:
        main(Job(sys.argv[1]))
    except (torch.OutOfMemoryError, MemoryError):
        say(out_of_memory=True)
