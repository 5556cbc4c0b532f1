"""The UNet in PyTorch, and the files that give every way the same weights and data.

`lux.jl` builds the same network, with its weights in the same order.
"""

import tomllib
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import nn
from torch.nn import functional


def _block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv3d(outputs, outputs, 3, padding=1),
        nn.ReLU(inplace=True),
    )


class Level(nn.Module):
    """One resolution, with all the coarser ones inside it."""

    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.down = _block(inputs, width)
        self.inner = _level(width, 2 * width, depth - 1)
        self.widen = nn.ConvTranspose3d(2 * width, width, 2, stride=2)
        self.up = _block(2 * width, width)

    def forward(self, x: torch.Tensor) -> Any:
        skip = self.down(x)
        x = self.widen(self.inner(functional.max_pool3d(skip, 2)))
        return self.up(torch.cat((x, skip), dim=1))


def _level(inputs: int, width: int, depth: int) -> nn.Module:
    return _block(inputs, width) if depth == 1 else Level(inputs, width, depth)


def new_model(depth: int, width: int) -> nn.Module:
    return nn.Sequential(_level(1, width, depth), nn.Conv3d(width, 1, 1))


def loss(model: nn.Module, scan: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return functional.mse_loss(model(scan), mask)


def write_inputs(folder: Path, size: tuple[int, ...], depth: int, width: int) -> int:
    """Write the weights, a noisy scan of a ball, and its mask. Returns the number of weights."""
    torch.manual_seed(0)
    weights = nn.utils.parameters_to_vector(new_model(depth, width).parameters()).detach()
    axes = torch.meshgrid(*(torch.linspace(-1, 1, n) for n in reversed(size)), indexing="ij")
    mask = (torch.stack(axes).square().sum(dim=0) < 0.5).float()
    for name, values in (
        ("weights", weights),
        ("scan", mask + torch.randn_like(mask)),
        ("mask", mask),
    ):
        values.numpy().tofile(folder / name)
    return len(weights)


class Job:
    """One run's settings and inputs. `size` is in Julia's order of axes."""

    def __init__(self, path: str) -> None:
        self.settings = settings = tomllib.loads(Path(path).read_text())
        self.device = torch.device(settings["device"])
        self._folder = Path(path).parent
        self._format = torch.channels_last_3d if settings["tuned"] else torch.contiguous_format
        torch.backends.cudnn.allow_tf32 = False  # which is not Float32

    def _read(self, name: str) -> torch.Tensor:
        return torch.from_numpy(numpy.fromfile(self._folder / name, dtype=numpy.float32))

    def model(self) -> nn.Module:
        model: Any = new_model(self.settings["depth"], self.settings["width"])
        parts = self._read("weights").split([p.numel() for p in model.parameters()])
        for parameter, values in zip(model.parameters(), parts, strict=True):
            parameter.detach().copy_(values.view_as(parameter))
        placed: nn.Module = model.to(self.device, memory_format=self._format)
        return placed

    def batch(self) -> tuple[torch.Tensor, ...]:
        shape = (1, 1, *reversed(self.settings["size"]))
        return tuple(self._read(name).view(shape).to(self.device) for name in ("scan", "mask"))

    def smallest_batch(self) -> tuple[torch.Tensor, ...]:
        shape = (1, 1, *[2 ** self.settings["depth"]] * 3)
        return tuple(torch.ones(shape, device=self.device) for _ in range(2))
