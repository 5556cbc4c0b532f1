"""A tiny MLP's whole step with the loop in Julia, beside torch's with its fused Adam."""

import copy
import statistics
import time

import torch
from torch import nn

import pybridge
from benchmarks.children import ROOT
from benchmarks.unet.model import loss

RATE = 1e-4
TURNS = 201

# The batch stays as torch's tensors, which is the one form that every device has.
LOOP = """
function (obj, batch, rate)
    x, y = map(keep, batch())
    adam = Adam(obj.parameters; rate)
    return function (steps)
        for _ in 1:steps
            obj(x, y)
            step!(adam, obj.parameters, obj.gradient)
        end
    end
end
"""


def measure(device: str, scale: float) -> tuple[float, float]:
    """The median seconds of our step and of torch's."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
    twin = copy.deepcopy(model)
    x, y = torch.randn(32, 16, device=device), torch.randn(32, 1, device=device)

    adam = torch.optim.Adam(twin.parameters(), RATE, fused=True)

    def theirs(steps: int) -> None:
        for _ in range(steps):
            adam.zero_grad()
            loss(twin, x, y).backward()
            adam.step()

    pybridge.include(ROOT / "examples/adam.jl")
    steps, threads = max(1, int(50 * scale)), torch.get_num_threads()
    seconds: tuple[list[float], ...] = ([], [])
    torch.set_num_threads(1)
    try:
        with pybridge.Objective(model, loss) as objective:
            ours = pybridge.seval(LOOP)(objective, lambda: (x, y), RATE)
            for _ in range(1 + TURNS):  # the first compiles
                for times, loop in zip(seconds, (ours, theirs), strict=True):
                    started = time.perf_counter()
                    loop(steps)
                    torch.get_device_module(device).synchronize()
                    times.append((time.perf_counter() - started) / steps)
    finally:
        torch.set_num_threads(threads)
    if not torch.isclose(loss(model, x, y), loss(twin, x, y), rtol=0.1, atol=1e-3):
        raise RuntimeError("the loop in Julia did not train the model as torch's did")
    return statistics.median(seconds[0][1:]), statistics.median(seconds[1][1:])
