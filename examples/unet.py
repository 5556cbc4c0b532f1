"""A small 3D UNet, and generated volumes for it to segment."""

import torch
from torch import nn
from torch.nn import functional

CHANNELS = 4
CLASSES = 3


def _block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, 3, padding=1, bias=False),
        nn.GroupNorm(2, outputs),
        nn.SiLU(),
    )


class UNet(nn.Module):
    def __init__(self, width: int = 4) -> None:
        super().__init__()
        self.down = nn.ModuleList([_block(CHANNELS, width), _block(width, 2 * width)])
        self.bottom = _block(2 * width, 4 * width)
        self.up = nn.ModuleList([_block(6 * width, 2 * width), _block(3 * width, width)])
        self.head = nn.Conv3d(width, CLASSES, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = functional.avg_pool3d(skips[-1], 2)
        x = self.bottom(x)
        for block in self.up:
            x = block(torch.cat((functional.interpolate(x, scale_factor=2), skips.pop()), dim=1))
        logits: torch.Tensor = self.head(x)
        return logits


def new_model() -> UNet:
    """The same initial weights every time."""
    torch.manual_seed(0)
    return UNet()


def volumes(step: int, size: int, batch: int = 2) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy scans of one ball per class, and their masks. `size` is a multiple of 4."""
    generator = torch.Generator().manual_seed(step)
    axis = torch.linspace(0, 1, size)
    grid = torch.stack(torch.meshgrid(axis, axis, axis, indexing="ij"))
    centres = torch.rand(batch, CLASSES, 3, 1, 1, 1, generator=generator)
    masks = ((grid - centres).square().sum(dim=2) < 0.1).to(axis.dtype)
    scans = torch.randn(batch, CHANNELS, size, size, size, generator=generator)
    scans[:, :CLASSES] += masks
    return scans, masks


def loss(model: nn.Module, scans: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
    device = next(model.parameters()).device
    return functional.binary_cross_entropy_with_logits(model(scans.to(device)), masks.to(device))
