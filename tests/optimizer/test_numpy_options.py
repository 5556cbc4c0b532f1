"""Options that are NumPy's scalars."""

import numpy
import pytest
import torch
from test_conventions import through_a_file
from test_on_device import optimisers

from pybridge import JuliaOptimizer, seval

RULE = """(x, dx; lr::Float32, betas::Tuple{Float16, Float64}, count::UInt8, on::Bool) ->
    (x .-= on * count * lr * betas[1] .* dx; nothing)"""


def weight():
    found = torch.ones(3, requires_grad=True)
    found.grad = torch.tensor([1.0, -2.0, 4.0])
    return found


@pytest.mark.parametrize("on_device", [False, True])
def test_they_keep_their_types_through_a_checkpoint(on_device):
    options = {"betas": (numpy.float16(0.5), numpy.float64(0.1)), "count": numpy.uint8(2)}
    x, y, rule = weight(), weight(), seval(RULE)
    first = JuliaOptimizer(
        [x], rule, on_device=on_device, lr=numpy.float32(0.25), on=numpy.True_, **options
    )
    resumed = JuliaOptimizer([y], rule, on_device=on_device, lr=1.0)
    resumed.load_state_dict(through_a_file(first.state_dict()))
    first.step()
    resumed.step()
    assert x.tolist() == y.tolist() == [0.75, 1.5, 0]


def test_a_value_that_a_hook_has_changed_is_not_rounded_to_the_old_type():
    optimizer = JuliaOptimizer([weight()], seval("(x, dx; lr) -> x"), lr=numpy.float32(0.5))
    saved = optimizer.state_dict()
    saved["param_groups"][0]["lr"] = 0.1
    optimizer.load_state_dict(saved)
    assert repr(optimizer.param_groups[0]["lr"]) == "0.1"


@pytest.mark.parametrize("kind", [numpy.float16, numpy.float32, numpy.float64])
@pytest.mark.parametrize("on_device", [False, True])
def test_adam_takes_them_as_torchs_does(kind, on_device):
    lr, betas = kind(0.1), (kind(0.9), kind(0.999))
    x, y = weight(), weight()
    ours = JuliaOptimizer(
        [x], optimisers("O.Adam()"), on_device=on_device, lr=lr, betas=betas, amsgrad=numpy.False_
    )
    theirs = torch.optim.Adam([y], lr=float(lr), betas=tuple(map(float, betas)))
    for _ in range(3):
        ours.step()
        theirs.step()
        ours.load_state_dict(through_a_file(ours.state_dict()))
    torch.testing.assert_close(x, y)


def test_nan_is_refused():
    optimizer = JuliaOptimizer([x := weight()], seval("(x, dx; lr) -> x .-= lr .* dx"), lr=1)
    optimizer.param_groups[0]["lr"] = numpy.float32("nan")
    with pytest.raises(ValueError, match="Invalid learning rate"):
        optimizer.step()
    assert x.tolist() == [1, 1, 1]
