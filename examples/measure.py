"""Train the UNet one way, in this process, and print what it cost as JSON."""

import argparse
import functools
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import unet
from memory import MIB, peak_bytes, reset_peak, resident_bytes
from tqdm import tqdm

import pybridge

WAYS = {
    "torch": "pure PyTorch",
    "scoped": "pybridge",
    "unscoped": "releases left to Julia's collector",
}
RATE = 0.01

Volumes = Callable[[int], tuple[torch.Tensor, torch.Tensor]]


def train_in_torch(volumes: Volumes, done: Callable[[float], bool]) -> None:
    model = unet.new_model()
    adam = torch.optim.Adam(model.parameters(), lr=RATE)

    def step(index: int) -> float:
        adam.zero_grad()
        loss = unet.loss(model, *volumes(index))
        loss.backward()
        adam.step()
        return loss.item()

    for index in itertools.count():
        if done(step(index)):
            return


def train_in_julia(loop: Any, volumes: Volumes, done: Callable[[float], bool]) -> None:
    with pybridge.Objective(unet.new_model(), unet.loss) as objective:
        loop(objective, volumes, done, rate=RATE)


def measure(way: str, steps: int, size: int, cap_mib: float) -> dict[str, Any]:
    torch.set_num_threads(1)
    if way == "unscoped":
        os.environ["PYBRIDGE_GOVERNOR"] = "off"  # or the bridge would collect for it
    train: Callable[..., None] = train_in_torch
    julia_bytes: Callable[[], int] = int  # 0, with no Julia
    if way != "torch":
        julia_bytes = pybridge.seval("Base.gc_bytes")
        pybridge.include(Path(__file__).with_name("loops.jl"))
        train = functools.partial(train_in_julia, pybridge.seval(f"train_{way}"))

    # One step on the smallest volumes loads and compiles what training needs.
    train(functools.partial(unet.volumes, size=4), lambda _loss: True)
    if way != "torch":
        # Or the peak would depend on how full start-up happened to leave Julia's pages.
        pybridge.seval("GC.gc(false)")
    progress = tqdm(total=steps, desc=WAYS[way], disable=None)
    baseline = resident_bytes()
    reset_peak()
    losses: list[float] = []
    resident: list[float] = []
    times = [time.perf_counter()]
    allocated = [julia_bytes()]

    def done(loss: float) -> bool:
        losses.append(loss)
        times.append(time.perf_counter())
        resident.append((resident_bytes() - baseline) / MIB)
        allocated.append(julia_bytes())
        progress.update()
        return len(losses) == steps or resident[-1] > cap_mib

    train(functools.partial(unet.volumes, size=size), done)
    peak = peak_bytes()
    progress.close()
    ledger = pybridge.stats()
    return {
        "steps": len(losses),
        "loss": losses[-1],
        "baseline_mib": baseline / MIB,
        "peak_mib": (peak - baseline) / MIB,
        "resident_mib": resident,
        "step_ms": 1000 * statistics.median(b - a for a, b in itertools.pairwise(times)),
        "julia_bytes_a_step": statistics.median(b - a for a, b in itertools.pairwise(allocated)),
        "collections": ledger["minor_collections"] + ledger["full_collections"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=WAYS)
    parser.add_argument("steps", type=int)
    parser.add_argument("size", type=int)
    parser.add_argument("cap_mib", type=float)
    print(json.dumps(measure(**vars(parser.parse_args()))))
