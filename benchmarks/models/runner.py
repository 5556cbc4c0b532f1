"""One model trained one way: runner.py MODEL WAY [BATCH]. Each line of input asks for a step."""

import gc
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from memory import peak_bytes, reset_peak, resident_bytes
from torch import nn

import pybridge
from benchmarks.children import ROOT
from benchmarks.models.workloads import WORKLOADS, Batch, Workload
from pybridge._governor.readings import trim_host

Step = Callable[[Batch], float]


def _with_optimizer(model: nn.Module, work: Workload, make: Callable[..., Any]) -> Step:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = make(groups, lr=work.rate)

    def step(batch: Batch) -> float:
        optimizer.zero_grad()
        loss, _ = work.loss(model, *batch)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def new_step(way: str, model: nn.Module, work: Workload) -> Step:
    if way == "torch":
        return _with_optimizer(model, work, torch.optim.AdamW)
    if way == "JuliaOptimizer":
        rule = pybridge.seval("adamw!")
        return _with_optimizer(
            model, work, lambda groups, lr: pybridge.JuliaOptimizer(groups, rule, lr=lr)
        )
    objective = pybridge.Objective(model, work.loss)
    update = pybridge.seval("adamw_for")(objective, lr=work.rate)

    def step(batch: Batch) -> float:
        loss = objective(*batch)
        update()
        return loss

    return step


def main(name: str, way: str, size: str | None = None) -> None:
    work = WORKLOADS[name](None if size is None else int(size))
    if way != "torch":
        pybridge.include(ROOT / "examples/adamw.jl")
    # Two steps of a miniature load and compile what training needs.
    step = new_step(way, work.miniature, work)
    step(work.batch(0))
    step(work.batch(1))
    del step
    gc.collect()
    pybridge.reclaim()
    trim_host()
    baseline = resident_bytes()
    reset_peak()

    for index, _ in enumerate(sys.stdin):
        if index == 0:
            step = new_step(way, work.load(), work)
            torch.manual_seed(0)
        batch = work.batch(index)
        started = time.process_time()
        loss = step(batch)
        seconds = time.process_time() - started
        print(json.dumps([loss, seconds, peak_bytes() - baseline, baseline]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
