"""One rank of `test_ranks.py`: rank_script.py <case> <folder for results>."""

import os
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import distributed, nn

import pybridge
from pybridge._objective import ranks

DATA = torch.linspace(-1, 2, 24, dtype=torch.float64).reshape(8, 3).sin()

DESCEND = """
function (obj, x)
    fg = PyBridge.fg!(obj, x)
    point, gradient, steps = copy(obj.parameters), copy(obj.gradient), Float64[]
    for _ in 1:10
        loss, step = fg(0.0, gradient, point), 8.0
        while fg(0.0, nothing, point - step * gradient) > loss - step * sum(abs2, gradient) / 2
            step /= 2
        end
        point -= step * gradient
        push!(steps, step)
    end
    obj.parameters .= point
    return steps
end
"""


def new_model(seed, width=4):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1)).double()
    model[0].bias.requires_grad_(False)
    return model


def loss(model, x, fail=False):
    if fail:
        raise ValueError("no good")
    return (model(x) - x.prod(dim=1, keepdim=True)).square().mean()


def train(model, x, **options):
    with pybridge.Objective(model, loss, **options) as objective:
        return {
            "steps": pybridge.seval(DESCEND)(objective, x).clone(),
            "mean": objective.accumulate((half,) for half in x.chunk(2)),
            "product": objective.hvp(torch.ones_like(objective.parameters), x),
            "loss": objective(x),
            "gradient": objective.gradient.clone(),
            "weights": {name: value.clone() for name, value in model.state_dict().items()},
        }


def caught(f):
    try:
        f()
    except Exception as error:
        return str(error)
    raise AssertionError("it did not fail")


def agree(rank):
    collectives, all_reduce = [], distributed.all_reduce
    distributed.all_reduce = lambda *a, **k: collectives.append(all_reduce(*a, **k))
    with mock.patch.object(ranks, "_PART", 8):  # so that the gradient goes in three parts
        result = train(new_model(rank), DATA.chunk(2)[rank], staged=bool(rank))
    collectives.clear()
    half = pybridge.Objective(new_model(rank).bfloat16(), lambda model: model[2].bias.sum() * rank)
    half()
    assert len(collectives) == 1 and half.gradient[-1] == 0.5
    return result


def curvature(rank=None):
    """The ranks have unequal numbers of rows, and rank 1 has its own in two batches."""
    halves = {None: [DATA[:4], DATA[4:]], 0: [DATA[:4]], 1: DATA[4:].chunk(2)}[rank]
    rows = {None: [DATA], 0: [DATA[:3]], 1: DATA[3:].chunk(2)}[rank]
    objective = pybridge.Objective(new_model(rank or 0), loss, staged=bool(rank))
    jacobian = objective.jacobian(lambda model, x: model(x), batches=[(x,) for x in rows])
    batches = [(x,) for x in halves]
    squares = lambda model, x: model(x), lambda y, x: y.pow(4).mean()
    operators = (
        objective.hessian(batches=batches),
        objective.gauss_newton(*squares, batches=batches),
    )
    found = [a.to_dense() for a in (*operators, jacobian)]
    found += [jacobian.value, jacobian @ objective.parameters.cos()]
    if rank is not None:
        error = caught(lambda: jacobian.T @ torch.ones(8 + rank).double())
        assert ("failed on rank 1", "8 elements")[rank] in error
        for own in (torch.ones(8) * rank, torch.ones(8) * (1 + rank), torch.eye(8)[rank]):
            assert "different vectors" in caught(lambda v=own: jacobian.T @ v.double())
    return [*found, jacobian.T @ jacobian.value]


def beside_a_device(rank):
    """A model on the CPU, where torch has an accelerator with a back end of its own."""
    distributed.Backend.default_device_backend_map["sim"] = "gloo"
    objective = pybridge.Objective(new_model(rank), loss)
    return objective(DATA.chunk(2)[rank]), distributed.get_backend_config()


def on_gpus(rank):
    """Only the model says which device is this rank's, until the script chooses the other."""
    device = torch.device("cuda", rank)
    x = DATA.chunk(2)[rank]
    losses = [pybridge.Objective(new_model(rank), loss)(x)]
    for staged in (True, False):
        objective = pybridge.Objective(new_model(rank).to(device), loss, staged=staged)
        losses.append(objective(x.to(device)))
    followed = torch.cuda.current_device()
    torch.cuda.set_device(1)
    pybridge.Objective(new_model(rank).to(device), loss)
    return losses, followed, torch.cuda.current_device()


def fail(rank):
    errors = [
        caught(lambda: pybridge.Objective(new_model(0, width=4 + rank), loss)),
        caught(lambda: pybridge.Objective(new_model(0).requires_grad_(rank == 0), loss)),
    ]
    objective = pybridge.Objective(new_model(rank), loss)
    errors.append(caught(lambda: objective(DATA, rank == 1)))
    assert objective(DATA) > 0  # both ranks can go on
    if rank == 1:
        return errors
    return [*errors, caught(lambda: objective(DATA))]


if __name__ == "__main__":
    case, folder = sys.argv[1:]
    rank = int(os.environ["RANK"])
    torch.save(globals()[case](rank), Path(folder, str(rank)))
    if case == "fail" and rank == 1:
        os._exit(0)  # with no goodbye, as if killed
