"""A loss with derivatives inside has the true gradient, which torch's fused norms do not give."""

import copy

import pytest
import torch
from torch import func, nn
from torch.utils.checkpoint import checkpoint

from pybridge import Objective

pytestmark = [pytest.mark.no_julia, pytest.mark.filterwarnings("ignore:.*torch.jit")]

NORMS = {
    "layer": lambda: nn.LayerNorm(4),
    "batch": lambda: nn.BatchNorm1d(2, track_running_stats=False),
    "instance": lambda: nn.InstanceNorm1d(2, affine=True),
    "weight": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
}


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), *middle, nn.Tanh(), nn.Linear(4, 1)).double()


def inputs():
    return torch.arange(24.0, dtype=torch.float64).cos().view(3, 2, 4).requires_grad_()


def slope(y, x):
    return torch.autograd.grad(y.square().sum(), x, create_graph=True)


def second(model, x):
    return slope(slope(model(x), x)[0], x)[0].square().sum()


LOSSES = {
    "first": lambda model, x: slope(model(x), x)[0].square().sum(),
    "second": second,
    "by weights": lambda model, x: sum(
        part.square().sum() for part in slope(model(x), list(model.parameters()))
    ),
    "hessian": lambda model, x: func.hessian(lambda x: model(x).sum())(x.detach()).square().sum(),
    "forward": lambda model, x: func.jacfwd(model)(x.detach()).square().sum(),
    "checkpoint": lambda model, x: (
        second(model, x) + checkpoint(model, x, use_reentrant=False).square().sum()
    ),
}


def assert_true_gradient(objective, *batch, **keywords):
    objective(*batch, **keywords)
    direction = torch.arange(len(objective.gradient), dtype=torch.float64).sin()
    found = (objective.gradient @ direction).item()
    objective.parameters.add_(direction, alpha=1e-6)
    above = objective(*batch, **keywords)
    objective.parameters.add_(direction, alpha=-2e-6)
    assert found == pytest.approx((above - objective(*batch, **keywords)) / 2e-6, rel=1e-5)


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_the_gradient_is_the_slope_of_the_loss(norm, loss):
    assert_true_gradient(Objective(network(norm()), loss), inputs())


@pytest.mark.parametrize("name", ["second", "forward"])
def test_a_norm_that_comes_last_and_leaves_no_node_in_the_graph(name):
    def second_alone(model, x):
        [first] = torch.autograd.grad(model(x)[..., 0].sum(), x, create_graph=True)
        return torch.autograd.grad(first[..., 0].sum(), x, create_graph=True)[0].square().sum()

    loss = second_alone if name == "second" else LOSSES[name]
    assert_true_gradient(Objective(network(nn.LayerNorm(4))[:2], loss), inputs())


def test_a_penalty_that_comes_only_in_a_later_step_is_noticed():
    def loss(model, x, *, penalised):
        return model(x).sum() + (second(model, x) if penalised else 0)

    objective = Objective(network(nn.LayerNorm(4)), loss)
    objective(inputs(), penalised=False)
    assert_true_gradient(objective, inputs(), penalised=True)


def test_evaluating_a_loss_in_forward_mode_gives_its_true_value():
    model, x = network(nn.LayerNorm(4)), inputs().detach()
    expected = func.jacrev(func.jacrev(model))(x).square().sum().item()
    objective = Objective(model, lambda model: func.jacfwd(func.jacfwd(model))(x).square().sum())
    assert objective.evaluate() == pytest.approx(expected)


def test_the_pass_that_is_run_again_draws_and_counts_once():
    ours = network(nn.Dropout(), nn.BatchNorm1d(2))
    theirs = copy.deepcopy(ours)
    torch.manual_seed(1)
    found = Objective(ours, second)(inputs())
    torch.manual_seed(1)
    assert found == pytest.approx(second(theirs, inputs()).item())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_a_loss_that_torch_gets_right_runs_once_in_torchs_own_forms(norm):
    ours, theirs, calls = network(norm()), network(norm()), []
    theirs.load_state_dict(ours.state_dict())
    objective = Objective(ours, lambda model, x: calls.append(x) or LOSSES["first"](model, x))
    objective(inputs())
    LOSSES["first"](theirs, inputs()).backward()
    assert len(calls) == 1 and torch.equal(ours[0].weight.grad, theirs[0].weight.grad)


def test_a_norm_that_cannot_be_replaced_is_refused():
    def loss(model, x):
        return second(lambda x: torch.layer_norm(model[0](x), (4,)).tanh(), x)

    with pytest.raises(RuntimeError, match="torch's gradient of those is wrong"):
        Objective(network(), loss)(inputs())
