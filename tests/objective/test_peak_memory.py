"""A step makes no copy that it does not need, and a failed one is still undone."""

import sys
import textwrap

import numpy
import pytest
import torch
from children import EXAMPLES, ROOT, run_warm
from torch import nn

from pybridge import Objective, _torch_private, seval

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux's peak can be reset")

PEAK = """
import memory, numpy, torch, pybridge

def peak_mib(f):
    before = memory.resident_bytes()
    memory.reset_peak()
    f()
    return (memory.peak_bytes() - before) / 2**20
"""


def measure(code):
    env = {"MALLOC_MMAP_THRESHOLD_": 65536, "PYTHONPATH": f"{ROOT}:{EXAMPLES}"}
    printed = run_warm(PEAK + textwrap.dedent(code), env=env).stdout
    return list(map(float, printed.split()))


@linux_only
def test_no_call_copies_a_constant_buffer():
    code = """
    search = pybridge.seval("obj -> PyBridge.fg!(obj)(0.0, zeros(1001), obj.parameters)")

    def run(table):
        model = torch.nn.Linear(1000, 1)
        model.register_buffer("table", table)
        obj = pybridge.Objective(model, lambda model: model(model.table[:8]).square().mean())
        calls = obj, obj.evaluate, lambda: obj.accumulate([(), ()]), lambda: obj.hvp(obj.gradient)
        return peak_mib(lambda: [call() for call in (*calls, lambda: search(obj), *calls)])

    run(torch.ones(8, 1000))
    print(run(torch.ones(25_000, 1000)), run(torch.from_numpy(numpy.ones((25_000, 1000), "f"))))
    """
    assert max(measure(code)) < 30  # of 95


@linux_only
def test_the_last_gradient_makes_room_for_the_activations():
    code = """
    model = torch.nn.ParameterList(torch.ones(2**18) for _ in range(64))
    obj = pybridge.Objective(model, lambda m: sum(p.sum() for p in m) * torch.ones(2**24).mean())
    obj()
    print(peak_mib(obj), obj.gradient.min().item(), obj.gradient.max().item())
    """
    peak, *gradient = measure(code)
    assert peak < 16 and gradient == [1, 1]  # 64 MiB each of gradient and of temporaries


@linux_only
def test_an_optimizers_first_step_does_not_hold_its_state_twice():
    code = """
    rule = pybridge.seval('(x, dx, state) -> get!(() -> zero(x), state, "sum") .+= dx')

    def first_step(length):
        weights = [torch.ones(length, requires_grad=True) for _ in range(32)]
        sum(weight.sum() for weight in weights).backward()
        return peak_mib(pybridge.JuliaOptimizer(weights, rule).step)

    first_step(1)
    before = memory.resident_bytes()
    print(first_step(2**20), (memory.resident_bytes() - before) / 2**20)
    """
    peak, left = measure(code)
    assert peak < 1.35 * 128 and left < 16


def with_queue(queue, write):
    def loss(model, fail):
        write(model)
        return model.weight.sum()[None][1 if fail else 0]

    model = nn.Linear(1, 1)
    model.register_buffer("queue", queue)
    return model, Objective(model, loss)


WRITES = [
    lambda model: model.queue.add_(1),
    lambda model: model.queue.data.add_(1),
    lambda model: setattr(model, "queue", model.queue + 1),
    lambda model: seval("queue -> queue .+= 1")(model.queue),
]


@pytest.mark.parametrize("lazily", [True, False])
@pytest.mark.parametrize("write", WRITES)
def test_a_failed_step_leaves_a_large_buffer_as_it_was(write, lazily, monkeypatch):
    if not lazily:
        monkeypatch.setattr(_torch_private, "lazy_clone", None)
    model, objective = with_queue(torch.zeros(2**17), write)
    for steps in range(3):
        with pytest.raises(IndexError):
            objective.accumulate([(False,), (True,)])
        assert model.queue.unique().tolist() == [steps]
        objective(False)


@pytest.mark.parametrize("write", WRITES[:2])
def test_a_first_write_to_a_buffer_on_numpys_memory_is_named_and_later_ones_are_undone(write):
    array = numpy.zeros(2**17, "f")
    _, objective = with_queue(torch.from_numpy(array), write)
    with pytest.raises(RuntimeError, match="wrote to the buffer 'queue'"):
        objective.evaluate(False)
    with pytest.raises(IndexError):
        objective(True)
    assert set(array) == {1}
