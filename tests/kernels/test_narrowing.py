"""A Float64 number leaves a kernel on Float32 arrays in Float32, unless the rule asks for more."""

import random

import pytest
import torch
from every_mode import compiling
from torch.utils._python_dispatch import TorchDispatchMode

from pybridge import JuliaOptimizer, seval

X, DX = torch.randn(2, 500, generator=torch.Generator().manual_seed(0))


class Types(TorchDispatchMode):
    """Those of the arrays that torch computes."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.numel() > 1:
            self.seen.add(result.dtype)
        return result


def after(body, device, dtype=torch.float32, **mode):
    weight = X.to(device, dtype, copy=True).requires_grad_()
    weight.grad = DX.to(device, dtype, copy=True)
    optimizer = JuliaOptimizer([weight], seval(f"(x, dx, state) -> ({body}; nothing)"), **mode)
    optimizer.step()
    return {"x": weight.detach().cpu(), **{k: v.cpu() for k, v in optimizer.state[weight].items()}}


def expression(choose, depth):
    """With `#` after each number, for its type."""
    if not depth:
        return choose.choice(["x", "dx"])
    a, b = expression(choose, depth - 1), expression(choose, depth - 1)
    k = f"{choose.uniform(0.1, 3):.4f}#"
    return choose.choice(
        [
            f"({k} * {a} + {b})",
            f"({a} - {b} * {k})",
            f"({a} / (abs({b}) + {k}))",
            f"max({a} * {k}, -{b})",
            f"ifelse(x > 0, {a} + {k}, {b})",
        ]
    )


@pytest.mark.parametrize("is_fused", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_plain_arithmetic_is_as_if_the_numbers_were_float32(device, is_fused):
    for seed in range(2 if is_fused else 8):
        body = f"@. x = {expression(random.Random(seed), 3)}"
        with compiling(is_fused and device != "sim"):
            found = after(body.replace("#", ""), device, on_device=True)
        assert torch.equal(found["x"], after(body.replace("#", "f0"), "cpu")["x"]), body


def test_no_array_is_float64(device):
    with Types() as types:
        after("@. x -= 0.1 * dx / (sqrt(0.9 * dx^2) + 1e-8)", device, on_device=True)
    assert types.seen == {torch.float32}


@pytest.mark.parametrize(
    "body",
    [
        "@. x = (Float64(x) + 1e7) - 1e7",
        "@. x = (x * 1e-60) * 1e60",
        "@. x = (x * 1e39) / 1e39",
        "@. x = ifelse(Float32(0.1) + 0 * x > 0.1, x, dx)",
        'state["wide"] = 0.1 .* x',
        'wide = 0.1 .* x; x .= wide; state["lost"] = Float32.(wide .- x)',
        "x .= (a -> (b = 0.1a; Float32(b - Float32(b)))).(x)",
    ],
)
def test_what_needs_float64_keeps_it(device, body):
    found, expected = after(body, device, on_device=True), after(body, "cpu")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_float64_weights_keep_their_digits(device):
    body = "@. x -= 0.1 * dx"
    found = after(body, device, torch.float64, on_device=True)
    torch.testing.assert_close(found, after(body, "cpu", torch.float64), rtol=0, atol=0)
