"""A user's own rule with `on_device`, on tensors so small that their number is the cost."""

import functools
import math
from typing import Any

import torch
from torch._dynamo.utils import counters

import pybridge
from benchmarks.device.workloads import Rows, Shapes, medians, seconds_of, with_gradients

ADAMW = """
function (x, dx, state; lr, betas, eps, weight_decay)
    m, v = get!(() -> zero(x), state, "m"), get!(() -> zero(x), state, "v")
    t = state["t"] = get(state, "t", 0) + 1
    b1, b2 = betas
    @. m = b1 * m + (1 - b1) * dx
    @. v = b2 * v + (1 - b2) * dx^2
    mean, square = m ./ (1 - b1^t), v ./ (1 - b2^t)
    @. x -= lr * (mean / (sqrt(square) + eps) + weight_decay * x)
    return nothing
end
"""
# One that looks at a size is traced for each tensor.
SIZED = ADAMW.replace("return nothing", "return size(x)")
OPTIONS: Any = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}


def _timer(code: str, shapes: Shapes, device: str) -> functools.partial[float]:
    parameters, rule = with_gradients(shapes, device), pybridge.seval(code)
    optimizer = pybridge.JuliaOptimizer(parameters, rule, on_device=True, **OPTIONS)
    return functools.partial(seconds_of, optimizer)


def users_adamw(device: str, scale: float) -> Rows:
    n = math.ceil(256 * math.sqrt(scale))
    matrices = [(3 * n, n), (n, n), (4 * n, n), (n, 4 * n)]
    shapes: Shapes = [*matrices, *((rows,) for rows, _ in matrices), *[(n,)] * 4] * 6
    fused = torch.optim.AdamW(with_gradients(shapes, device), fused=True, **OPTIONS)
    for code, what in (ADAMW, "A user's AdamW"), (SIZED, "The same, if it looks at a size"):
        timers = _timer(code, shapes, device), functools.partial(seconds_of, fused)
        a, b = medians(*timers, turns=math.ceil(200 * scale) + 7)
        work = f"{what}, Float64 options, 72 tensors"
        yield work, f"{a:.3g} ms", f"fused, {b:.3g} ms", a / b


def scaling(device: str, scale: float) -> Rows:
    few = max(2, math.ceil(300 * scale))
    for code, what in (ADAMW, "that AdamW"), (SIZED, "the one that looks at a size"):
        timers = [_timer(code, [(256, 256), *[(8, 8)] * n], device) for n in (few, 10 * few)]
        medians(timers[0], turns=7)
        before = counters["stats"]["unique_graphs"]
        b, a = medians(*timers, turns=21)
        work = f"{10 * few:,} tensors, {what}"
        yield work, f"{a:.3g} ms", f"{few}, {b:.3g} ms", a / b
        compiled = counters["stats"]["unique_graphs"] - before
        yield "Programs compiled for the greater number", str(compiled), "", compiled
