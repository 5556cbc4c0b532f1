"""A tiny MLP's training step, where the bridge's own cost shows most."""

import sys

import torch
from torch import nn

import pybridge
from benchmarks.bridge.timing import compare
from benchmarks.children import ROOT


def new_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))


def loss(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(model(x), y)


def main(scale: float) -> None:
    x, y = torch.randn(32, 16), torch.randn(32, 1)
    pybridge.include(ROOT / "examples/adam.jl")
    objective = pybridge.Objective(new_model(), loss)
    update = pybridge.seval("adam_for")(objective, 1e-4)
    model = new_model()
    adam = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True)

    def ours() -> float:
        value = objective(x, y)
        update()
        return value

    def theirs() -> float:
        adam.zero_grad()
        value = loss(model, x, y)
        value.backward()
        adam.step()
        return value.item()

    compare("tiny MLP step, Adam in Julia", max(1, int(200 * scale)), ours, "fused Adam", theirs)
    if abs(ours() - theirs()) > 0.01:
        sys.exit("the two ways did not train alike")


if __name__ == "__main__":
    main(float(sys.argv[1]))
