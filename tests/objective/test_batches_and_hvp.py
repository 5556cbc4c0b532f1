"""Gradient accumulation and Hessian-vector products."""

import copy
import weakref

import pytest
import torch
from test_objective import Everything, X, both_modes, loss, small, state
from torch import nn

from pybridge import Objective


def plain():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


@both_modes
def test_weighted_micro_batches_equal_the_whole_batch(staged):
    with Objective(plain(), loss, staged=staged) as objective:
        expected, gradient = objective(X), objective.gradient.clone()
        found = objective.accumulate([(X[:2],), [X[2:]]], weights=[2, 3])
        assert found == pytest.approx(expected)
        torch.testing.assert_close(objective.gradient, gradient)


def test_one_micro_batch_is_alive_at_a_time(no_collector):
    watched = []

    def batch():
        assert not any(reference() is not None for reference in watched)
        x = X.clone()
        watched.append(weakref.ref(x))
        return (x,)

    Objective(plain(), loss).accumulate(batch() for _ in range(10))
    assert len(watched) == 10


def test_a_micro_batch_that_ran_out_of_memory_counts_once():
    failures = [MemoryError()]

    def fail_once(_gradient):
        if failures:
            raise failures.pop()

    def flaky(model, x, risky):
        hidden = model[:2](x)
        if risky:
            hidden.register_hook(fail_once)  # after the last layer's gradient is in
        return loss(model[2], hidden)

    with Objective(plain(), flaky) as objective:
        objective.accumulate([(X, False), (X, True)])
        gradient = objective.gradient.clone()
        objective(X, False)
        assert not failures
        torch.testing.assert_close(gradient, objective.gradient)


@pytest.mark.parametrize(
    ("batches", "weights", "cause"),
    [
        ([], None, "no batches"),
        ([(X,), X], None, "must be a tuple"),
        ([(X,), (X,)], [1], "as many weights"),
        ([(X,)], [1, 1], "as many weights"),
        ([(X,)], [float("nan")], "finite"),
    ],
)
def test_bad_micro_batches_leave_the_model_as_it_was(batches, weights, cause):
    model = small()
    before = state(model)
    with pytest.raises((TypeError, ValueError), match=cause):
        Objective(model, loss).accumulate(batches, weights)
    torch.testing.assert_close(model.state_dict(), before)


def channels_last():
    return nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last)


@both_modes
@pytest.mark.parametrize(
    ("make", "x"),
    [
        (small, X.double()),
        (Everything, torch.arange(15).reshape(5, 3) % 7),
        (channels_last, torch.linspace(0, 1, 48).double().reshape(1, 3, 4, 4)),
    ],
)
def test_hvp_matches_differences_of_the_gradient(make, x, staged):
    torch.manual_seed(0)
    model = make().double()
    if make is Everything:
        model.embed.sparse = False  # torch has no second derivative for it
    with Objective(model, loss, staged=staged) as objective:
        direction = torch.randn_like(objective.parameters)
        objective(x)
        before = copy.deepcopy((objective.gradient, model.state_dict()))
        product = objective.hvp(direction, x)
        torch.testing.assert_close((objective.gradient, model.state_dict()), before, rtol=0, atol=0)

        objective.parameters += 1e-6 * direction
        objective(x)
        above = objective.gradient.clone()
        objective.parameters -= 2e-6 * direction
        objective(x)
        expected = (above - objective.gradient) / 2e-6
        torch.testing.assert_close(product, expected, rtol=1e-5, atol=1e-6)


def test_hvp_is_one_operator_under_dropout_and_keeps_no_graph(no_collector):
    watched = []

    def watching(model, x):
        hidden = nn.functional.dropout(model(x))
        watched.append(weakref.ref(hidden.untyped_storage()))
        return hidden.square().sum()

    with Objective(plain(), watching) as objective:
        direction = torch.ones_like(objective.parameters)
        assert torch.equal(objective.hvp(direction, X), objective.hvp(direction, X))
        assert [reference() for reference in watched] == [None, None]
        with pytest.raises(ValueError, match="flat tensor of 21"):
            objective.hvp(direction[1:], X)


def test_hvp_of_a_linear_loss_is_zero():
    with Objective(nn.Linear(3, 1), lambda model: model(X).sum()) as objective:
        assert not objective.hvp(torch.ones(4)).any()
