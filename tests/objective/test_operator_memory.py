"""What an operator holds, and the line at which it lets go."""

import weakref

import pytest
import torch
from children import need_saved_tensors
from test_operators import X, Y, each_kind, loss, new_model, operator
from test_peak_memory import linux_only, measure
from torch import nn

import pybridge
from pybridge import Objective, seval


def watched(model):
    """A list that says, for each forward pass so far, whether its graph is alive."""
    storages = []
    model[1].register_forward_hook(
        lambda _m, _x, y: storages.append(weakref.ref(y.untyped_storage()))
    )
    return lambda: [storage() is not None for storage in storages]


def leave_with(make):
    with make() as found:
        yield found


def leave_scope(make):
    with pybridge.scope():
        yield make()


def release(make):
    yield (found := make())
    pybridge.release(found.T)


def release_in_julia(make):
    yield (found := make())
    seval("A -> (release!(A); nothing)")(found)


@each_kind
@pytest.mark.parametrize("way", [leave_with, leave_scope, release, release_in_julia])
def test_its_graph_goes_at_that_line(no_collector, way, kind):
    alive = watched(model := new_model())
    objective = Objective(model, loss)
    for found in way(lambda: operator(objective, kind, X, Y)):
        found.T @ (found @ objective.parameters)
        assert alive() == [True]
    assert alive() == [False]
    with pytest.raises(RuntimeError, match="was released"):
        found @ objective.parameters


@each_kind
def test_its_graph_goes_with_its_last_reference_or_its_objective(no_collector, kind):
    alive = watched(model := new_model())
    objective = Objective(model, loss)
    with pybridge.scope():
        kept = pybridge.keep(operator(objective, kind, X, Y))
    operator(objective, kind, X, Y) @ objective.parameters
    assert alive() == [True, False]
    objective.close()
    assert alive() == [False, False]
    with pytest.raises(RuntimeError, match="Objective is gone"):
        kept.to_dense()


@each_kind
def test_over_batches_one_graph_is_alive_at_a_time(no_collector, kind):
    alive = watched(model := new_model())
    model.register_forward_pre_hook(lambda *_: None if not any(alive()) else pytest.fail("two"))
    objective = Objective(model, loss)
    found = operator(objective, kind, batches=[(X, Y)] * 5)
    found.T @ (found @ objective.parameters)
    assert alive() == [False] * 15


def test_the_graph_of_old_weights_goes_before_a_new_one_is_made(no_collector):
    alive = watched(model := new_model())
    objective = Objective(model, loss)
    old = objective.hessian(X, Y)
    objective.parameters *= 2
    new = objective.hessian(X, Y)
    assert alive() == [False, True] and old.shape == new.shape


@linux_only
def test_memory_is_flat_over_a_thousand_products():
    code = """
    model = torch.nn.Linear(256, 256)  # 256 KiB for each vector
    obj = pybridge.Objective(model, lambda model: model(torch.ones(4, 256)).tanh().sum())
    hessian, v = obj.hessian(), obj.parameters.clone()
    in_julia = pybridge.seval('''
        using LinearAlgebra
        (H, v, n) -> (y = similar(v); GC.enable(false); foreach(_ -> mul!(y, H, v), 1:n))
    ''')
    in_python = lambda H, v, n: all((H @ v).any() for _ in range(n))
    for products in (in_python, in_julia):
        products(hessian, v, 10)
        print(peak_mib(lambda: products(hessian, v, 1000)))
    """
    assert max(measure(code)) < 15  # of 250, if the products were kept


@linux_only
def test_over_batches_it_takes_the_memory_of_one():
    code = """
    model = torch.nn.Sequential(torch.nn.Linear(8, 512), torch.nn.Tanh(), torch.nn.Linear(512, 1))
    obj = pybridge.Objective(model, lambda model, x: model(x).square().mean())
    for count in (1, 1, 8):
        batches = [(torch.randn(4096, 8),) for _ in range(count)]
        print(peak_mib(lambda: obj.hessian(batches=batches) @ obj.parameters))
    """
    _, one, eight = measure(code)
    assert one > 24 and eight < 1.1 * one


@pytest.mark.parametrize("holder", ["Python", "Julia"])
def test_the_report_names_one_that_is_kept(holder):
    need_saved_tensors()
    model = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 1))
    objective = Objective(model, lambda model, x: model(x).square().mean())
    curvature = objective.hessian(torch.randn(4096, 8))
    if holder == "Julia":
        seval("A -> (global curvature = keep(A); nothing)")(curvature)
        del curvature
    print(text := str(pybridge.report()))
    objective.close()
    assert "curvature" in text and "operator" in text
