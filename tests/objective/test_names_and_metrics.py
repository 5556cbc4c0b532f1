"""What a training loop needs of an Objective: names, metrics, evaluation and keywords."""

import copy
import pickle

import pytest
import torch
from test_objective import X, loss, small, state
from test_weights import every_storage
from torch import nn

from pybridge import Objective, seval


@every_storage
def test_named_parts_have_the_models_shapes_and_alias_the_vectors(options):
    model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    reference, image = copy.deepcopy(model), torch.randn(2, 3, 4, 4)
    loss(reference, image).backward()
    with Objective(model, loss, **options) as objective:
        objective(image)
        assert list(objective.named_parameters) == list(objective.named_gradients)
        for name, parameter in reference.named_parameters():
            torch.testing.assert_close(objective.named_gradients[name].float(), parameter.grad)
            objective.named_parameters[name] -= objective.named_gradients[name]
        assert type(pickle.loads(pickle.dumps(objective.named_parameters))) is dict
        with pytest.raises(ValueError, match=r"shape \(4,\)"):
            objective.named_parameters["bias"] = torch.ones(1)
    torch.testing.assert_close(model.weight, reference.weight - reference.weight.grad)


def scored(model, x, *, scale=1):
    y = model(x)
    return scale * y.square().mean(), {"mean": y.mean(), "rows": len(x), "more": [y, "text"]}


def test_metrics_are_the_last_calls_and_hold_no_graph():
    model = small()
    objective = Objective(model, scored)
    assert objective.metrics is None
    assert objective(X, scale=3) == pytest.approx(3 * loss(model, X).item())
    metrics = objective.metrics
    assert metrics["mean"] == model(X).mean().item() and type(metrics["mean"]) is float
    assert torch.equal(metrics["more"][0], model(X)) and not metrics["more"][0].requires_grad
    objective.hvp(objective.gradient, X[:3], scale=2)
    assert objective.metrics is metrics


def test_accumulate_takes_keywords_and_averages_the_metrics():
    objective = Objective(nn.Linear(3, 1), scored)
    whole, mean = objective(X, scale=2), objective.metrics["mean"]
    batches = [(X[:1],), {"x": X[1:]}, (X[:0],)]
    assert objective.accumulate(batches, [1, 4, 0], scale=2) == pytest.approx(whole)
    assert objective.metrics["mean"] == pytest.approx(mean, abs=1e-6)
    assert objective.metrics["rows"] == pytest.approx(17 / 5)


@every_storage
def test_evaluate_has_the_newest_weights_and_changes_nothing(options):
    model = small().append(nn.Dropout()).append(nn.Dropout().eval())
    with Objective(model, scored, **options) as objective:
        objective(X)
        objective.parameters -= 0.1 * objective.gradient
        gradient, buffers = objective.gradient.clone(), copy.deepcopy(list(model.buffers()))
        grads = [p.grad for p in model.parameters()]
        found = objective.evaluate(X, scale=2)
        assert [module.training for module in model] == [True] * 4 + [False]
        assert all(p.grad is grad for p, grad in zip(model.parameters(), grads, strict=True))
        assert torch.equal(objective.gradient, gradient)
        torch.testing.assert_close(list(model.buffers()), buffers, rtol=0, atol=0)
        assert objective.metrics["mean"] == model.eval()(X).mean().item()
    assert found == 2 * loss(model, X).item()


def test_evaluate_makes_no_graph_and_undoes_a_write_to_a_buffer():
    def counting(model, fail):
        model[1].running_mean += 1
        assert not model(X).requires_grad and not model.training
        return model(X)[9 if fail else 0]

    model = small()
    objective, before = Objective(model, counting), state(model)
    objective.evaluate(False)
    with pytest.raises(IndexError):
        objective.evaluate(True)
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_julia_loss_given_in_python_gets_python_objects():
    julia_loss = seval("(model, x; power) -> (model(x.relu()).pow(power).sum(), (; power))")
    model = nn.Linear(3, 1)
    objective = Objective(model, julia_loss)
    assert objective(X, power=2) == pytest.approx(model(X).square().sum().item())
    assert objective.metrics.power == 2
