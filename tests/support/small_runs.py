"""Steps on a few tensors with given gradients, for tests of JuliaOptimizer's options."""

import io

import pytest
import torch

MODES = [{}, {"on_device": True}, {"in_backward": True}, {"on_device": True, "in_backward": True}]


def _name(mode):
    return "+".join(mode) or "default"


in_every_mode = pytest.mark.parametrize("mode", MODES, ids=_name)
in_either_place = pytest.mark.parametrize("mode", MODES[:2], ids=_name)


def weights(shapes, device="cpu", dtype=torch.float32):
    """Each is a bfloat16 number, so that runs in all types start alike."""
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator).bfloat16() for shape in shapes]
    return [x.to(device, dtype).requires_grad_() for x in values]


def take_steps(optimizer, steps):
    """The gradients depend only on the numbers in `steps`. Gives the weights, as float32."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    for step in steps:
        generator = torch.Generator().manual_seed(1 + step)
        gradients = [torch.randn(p.shape, generator=generator).bfloat16() for p in parameters]
        optimizer.zero_grad()
        torch.autograd.backward(parameters, list(map(torch.Tensor.to, gradients, parameters)))
        optimizer.step()
    return values_of(parameters)


def values_of(parameters):
    return [p.detach().to("cpu", torch.float32, copy=True) for p in parameters]


def distance(found, expected, start):
    """As a share of the way that the weights have gone."""
    found, expected, start = (
        torch.cat([x.flatten() for x in xs]) for xs in (found, expected, start)
    )
    return float((found - expected).norm() / (expected - start).norm())


def through_a_file(checkpoint):
    torch.save(checkpoint, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_resumes(make, steps=3):
    """`make()` gives a new optimiser. A run from its checkpoint must go on to the same bits."""
    first, second = make(), make()
    take_steps(first, range(steps))
    second.load_state_dict(through_a_file(first.state_dict()))
    with torch.no_grad():
        for ours, theirs in zip(second.param_groups, first.param_groups, strict=True):
            torch._foreach_copy_(ours["params"], theirs["params"])
    later = range(steps, 2 * steps)
    torch.testing.assert_close(take_steps(second, later), take_steps(first, later), rtol=0, atol=0)
    return first, second
