"""PyTorch's side of a physics-informed network for Poisson's equation on the unit square.

The equation is -Δu = 2π² sin(πx) sin(πy), with u = 0 on the edge. Its solution is sin(πx) sin(πy).
"""

import math

import torch
from torch import Tensor, nn


def new_model(width: int = 16) -> nn.Module:
    torch.manual_seed(0)
    layers = nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    return nn.Sequential(*layers).double()


def solution(points: Tensor) -> Tensor:
    return (math.pi * points).sin().prod(dim=1)


def grid(side: int) -> Tensor:
    line = torch.linspace(0, 1, side, dtype=torch.float64)
    return torch.cartesian_prod(line, line)


def points(side: int = 20) -> tuple[Tensor, Tensor]:
    """Those inside, and those on the edge."""
    every = grid(side)
    is_edge = ((every == 0) | (every == 1)).any(dim=1)
    return every[~is_edge], every[is_edge]


def residuals(model: nn.Module, inside: Tensor, edge: Tensor) -> Tensor:
    x = inside.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    laplacian = sum(
        torch.autograd.grad(slope[:, i].sum(), x, create_graph=True)[0][:, i] for i in range(2)
    )
    return torch.cat([laplacian + 2 * math.pi**2 * solution(inside), 10 * model(edge).flatten()])


def loss(model: nn.Module, inside: Tensor, edge: Tensor) -> Tensor:
    return residuals(model, inside, edge).square().mean()


@torch.no_grad()
def error(model: nn.Module) -> float:
    """Relative, in the 2-norm, on a finer grid than it is trained on."""
    fine = grid(101)
    return float((model(fine).flatten() - solution(fine)).norm() / solution(fine).norm())
