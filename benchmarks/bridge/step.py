"""Training steps: a tiny MLP's, where the bridge's own cost shows most, and the UNet's."""

import copy
import sys

import torch
from torch import nn

import pybridge
from benchmarks.bridge.timing import compare
from benchmarks.children import ROOT
from benchmarks.unet.model import loss, new_model
from benchmarks.unet.pytorch import bridge_step, torch_step

RATE = 1e-4


def race(work: str, calls: int, model: nn.Module, *batch: torch.Tensor, fused: bool) -> None:
    twin = copy.deepcopy(model)
    ours, theirs = bridge_step(model, RATE), torch_step(twin, RATE, fused=fused)
    peer = f"torch.optim.Adam(fused={fused})"
    compare(work, calls, lambda: ours(*batch), peer, lambda: theirs(*batch))
    if not torch.isclose(loss(model, *batch), loss(twin, *batch), rtol=0.01, atol=0.01):
        sys.exit("the two ways did not train alike")


def main(scale: float) -> None:
    torch.manual_seed(0)
    pybridge.include(ROOT / "examples/adam.jl")
    mlp = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))
    calls = max(1, int(200 * scale))
    race("tiny MLP step", calls, mlp, torch.randn(32, 16), torch.randn(32, 1), fused=True)
    side = 4 * max(1, round(8 * scale ** (1 / 3)))
    scan, mask = torch.rand(2, 1, 1, side, side, side)
    race(f"UNet step at {side}³", 1, new_model(3, 8), scan, mask, fused=False)


if __name__ == "__main__":
    main(float(sys.argv[1]))
