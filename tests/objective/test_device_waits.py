"""However many buffers a model has, a call waits for its device only a few times."""

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from pybridge import Objective, seval

X = torch.linspace(-1, 2, 8).reshape(4, 2).square()


class Waits(TorchDispatchMode):
    """Counts the operations that bring a value to the host."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        aten = torch.ops.aten
        self.count += function in (aten.equal.default, aten._local_scalar_dense.default)
        return function(*args, **(kwargs or {}))


def waits_of_each_call(norms, monkeypatch):
    model = nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(norms)))
    objective = Objective(model, lambda model: model(X).square().mean())
    search = seval("""function (obj)
        fg, x = PyBridge.fg!(obj), Array(obj.parameters)
        return () -> fg(0.0, similar(x), x)
    end""")(objective)
    counts, tolist = [], torch.Tensor.tolist

    def counted_tolist(tensor):  # which on the CPU reaches no dispatch mode
        waits.count += 1
        return tolist(tensor)

    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "tolist", counted_tolist)
        for call in (search, search, objective, search, objective.evaluate):
            with Waits() as waits:
                call()
            counts.append(waits.count)
    assert [norm.num_batches_tracked for norm in model] == [2] * norms
    return counts


def test_the_waits_of_a_call_do_not_grow_with_the_buffers(monkeypatch):
    counts = waits_of_each_call(53, monkeypatch)
    assert min(counts) >= 1 and max(counts) <= 4  # one is for the loss
