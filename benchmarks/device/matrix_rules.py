"""`examples/optimizers`' rules for matrices with `on_device`, beside the same in torch."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

import pybridge
from benchmarks.children import ROOT, missing_packages
from benchmarks.device.workloads import Rows, Shapes, medians, seconds_of, with_gradients

EVERY = 4  # steps between two factorisations, and in one timing

State = dict[str, Any]


class Transcribed(torch.optim.Optimizer):
    """`update(weights, gradient, state)` for each parameter. Tests hold the examples to these."""

    def __init__(self, parameters: Any, update: Callable[..., None], **options: Any) -> None:
        super().__init__(parameters, {})
        self._update = functools.partial(update, **options)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for p in self.param_groups[0]["params"]:
            self.state[p]["t"] = self.state[p].get("t", 0) + 1
            self._update(p, p.grad, self.state[p])


def _averaged(state: State, key: str, new: torch.Tensor, beta: float) -> torch.Tensor:
    if key not in state:
        state[key] = torch.zeros_like(new)
    mean: torch.Tensor = state[key].lerp_(new, 1 - beta)
    return mean


def soap(w: torch.Tensor, g: torch.Tensor, state: State, every: int) -> None:
    if t := state["t"] - 1:
        left, right = state["bases"]
        m = _averaged(state, "m", g, 0.95)
        v = _averaged(state, "v", (left.T @ g @ right).square_(), 0.95)
        change = left @ (left.T @ m @ right).div_(v.sqrt().add_(1e-8)) @ right.T
        w.mul_(1 - 3e-5).sub_(change, alpha=3e-3 * math.sqrt(1 - 0.95**t) / (1 - 0.95**t))
    factors = _averaged(state, "L", g @ g.T, 0.95), _averaged(state, "R", g.T @ g, 0.95)
    if t == 0:
        state["bases"] = [torch.linalg.eigh(f).eigenvectors.flip(1) for f in factors]
    elif t % every == 0:
        pairs = zip(factors, state["bases"], strict=True)
        state["bases"] = [torch.linalg.qr(f @ q).Q for f, q in pairs]


def galore(w: torch.Tensor, g: torch.Tensor, state: State, every: int, rank: int) -> None:
    (w, g), t = (w, g) if len(w) < len(w.T) else (w.T, g.T), state["t"]
    if (t - 1) % every == 0:
        basis = torch.linalg.svd(g, full_matrices=False).U[:, :rank]
        state["P"] = basis * basis.sum(0).sign()
    r = state["P"].T @ g
    m, v = _averaged(state, "m", r, 0.9), _averaged(state, "v", r.square(), 0.999)
    rate = 0.01 * 0.25 * math.sqrt(1 - 0.999**t) / (1 - 0.9**t)
    w.sub_(state["P"] @ (m / v.sqrt().add_(1e-6)), alpha=rate)


def _seconds(optimizer: torch.optim.Optimizer) -> float:
    return sum(seconds_of(optimizer) for _ in range(EVERY)) / EVERY


def matrix_rules(device: str, scale: float) -> Rows:
    width = max(2, round(768 * math.sqrt(scale)))
    shapes: Shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    rules: dict[str, tuple[str, dict[str, Any], Any]] = {
        "adafactor": ("adafactor!", {}, torch.optim.Adafactor),
        "soap": ("soap!", {"every": EVERY}, functools.partial(Transcribed, update=soap)),
        "galore": (
            "galore!",
            {"every": EVERY, "rank": width // 4 or 1},
            functools.partial(Transcribed, update=galore),
        ),
    }
    if hasattr(torch.optim, "Muon") and not missing_packages("BFloat16s"):
        in_bfloat16 = "using BFloat16s; (x, dx, state) -> muon!(x, dx, state; precision = BFloat16)"
        rules["muon"] = in_bfloat16, {}, torch.optim.Muon
    for name, (code, options, peer) in rules.items():
        pybridge.include(ROOT / f"examples/optimizers/{name}.jl")
        parameters, rule = with_gradients(shapes, device), pybridge.seval(code)
        ours = pybridge.JuliaOptimizer(parameters, rule, on_device=True, **options)
        theirs = peer(with_gradients(shapes, device), **options)
        a, b = medians(*(functools.partial(_seconds, x) for x in (ours, theirs)), turns=6, unused=1)
        whose = "a transcription" if isinstance(theirs, Transcribed) else "torch's"
        work = f"`{name}!`, the 4 matrices of a block of distilgpt2"
        yield work, f"{a:.3g} ms", f"{whose}, {b:.3g} ms", a / b
