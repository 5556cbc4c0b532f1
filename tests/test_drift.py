"""The model and the flat vector stay one, or it is an error."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn

from pybridge import JuliaError, Objective, seval

STORAGES = {"aliased": {}, "staged": {"staged": True}, "master": {"dtype": torch.float64}}
every_storage = pytest.mark.parametrize("options", STORAGES.values(), ids=STORAGES)
copied = pytest.mark.parametrize("options", list(STORAGES.values())[1:], ids=list(STORAGES)[1:])


def line(value=0.0):
    model = nn.Linear(2, 1, bias=False)
    nn.init.constant_(model.weight, value)
    return model


def loss(model):
    return (model.weight - 1).square().sum()


def in_python(objective):
    def step():
        objective.parameters -= 0.25 * objective.gradient

    return step


def in_julia(objective):
    return seval("obj -> (θ = obj.parameters; () -> (θ .-= 0.25f0 .* obj.gradient; nothing))")(
        objective
    )


def rebind(model):
    model.weight.data = model.weight.data * 0.5


def assign(model):
    model.load_state_dict({"weight": model.weight.detach() * 0.5}, assign=True)


def in_place(model):
    with torch.no_grad():
        model.weight *= 0.5


@every_storage
@pytest.mark.parametrize("stepper", [in_python, in_julia])
@pytest.mark.parametrize("decay", [rebind, assign, in_place])
def test_a_decay_between_the_gradient_and_the_step_loses_neither(decay, stepper, options):
    model, expected = line(), 0.0
    with Objective(model, loss, **options) as objective:
        step = stepper(objective)
        for _ in range(5):
            objective()
            decay(model)
            step()
            expected = expected / 2 - (expected - 1) / 2
    assert model.weight.tolist() == [[expected] * 2] == [[0.5, 0.5]]


@pytest.mark.parametrize("decay", [rebind, assign, in_place])
def test_a_decay_after_the_step_loses_neither(decay):
    model, expected = line(), 0.0
    with Objective(model, loss) as objective:
        weights, gradient = objective.parameters, objective.gradient
        for _ in range(5):
            objective()
            weights -= 0.25 * gradient
            decay(model)
            expected = (expected - (expected - 1) / 2) / 2
    assert model.weight.tolist() == [[expected] * 2]


def test_a_step_that_could_not_be_seen_coming_is_an_error():
    model = line(4)
    objective = Objective(model, loss)
    weights = objective.parameters
    objective()
    rebind(model)
    weights -= 1
    with pytest.raises(RuntimeError, match="did not reach the model"):
        objective()
    assert model.weight.tolist() == [[2, 2]] and objective() == 2


@copied
@pytest.mark.parametrize("decay", [rebind, in_place])
def test_overwriting_every_step_of_a_copy_is_an_error_and_sync_cures_it(decay, options):
    def train(between):
        model = line()
        with Objective(model, loss, **options) as objective:
            for _ in range(4):
                objective()
                in_python(objective)()
                between(objective)
                decay(model)
        return model.weight[0, 0].item()

    with pytest.raises(RuntimeError, match=r"call sync\(\)"):
        train(lambda _: None)
    assert train(Objective.sync) == (1 - 4**-4) / 3


@every_storage
@pytest.mark.parametrize("use", [Objective.__call__, Objective.evaluate])
def test_swapping_averaged_weights_in_and_out_keeps_both(use, options):
    model, average = line(5), torch.full((1, 2), 2.0)

    def swap():
        model.weight.data, average.data = average.data, model.weight.data

    with Objective(model, loss, **options) as objective:
        swap()
        assert use(objective) == 2
        swap()
        assert objective() == 32
        in_python(objective)()
    assert (model.weight.tolist(), average.tolist()) == ([[3, 3]], [[2, 2]])


def test_a_backup_outlives_the_weights_that_replace_it():
    model = line(5)
    with Objective(model, loss) as objective:
        backup = model.state_dict()
        model.load_state_dict(line(2).state_dict(), assign=True)
        assert objective() == 2
    assert backup["weight"].tolist() == [[5, 5]]


def test_a_superseded_objective_can_be_read_but_takes_no_write():
    model = line(3)
    first = Objective(model, loss)
    flat, named = first.parameters, first.named_parameters
    read, write = seval("""function (obj)
        part = obj.named_parameters["weight"]
        return () -> sum(part), () -> (view(part, 1:1) .= 7; nothing)
    end""")(first)
    second = Objective(model, loss)
    assert read() == flat.sum() == 6
    with pytest.raises(JuliaError, match="second Objective"):
        write()
    for tensor in (flat, flat[1:], named["weight"]):
        with pytest.raises(RuntimeError, match="reached no model"):
            tensor.fill_(7)
    assert type(copy.deepcopy(flat)) is torch.Tensor and second() == 8


def test_a_parameter_that_another_objective_adopts_closes_its_first():
    model, other = line(), line(3)
    ours, theirs = Objective(model, loss), Objective(other, loss)
    model.weight = other.weight
    assert ours() == 8
    with pytest.raises(RuntimeError, match="second Objective"):
        theirs()


@pytest.mark.parametrize("where", ["attribute", "detached", "closure"])
def test_a_view_of_a_weight_moves_with_it(where):
    model = nn.Linear(2, 1)
    model.tied = [model.bias.detach() if where == "detached" else model.bias[None].t()]
    view = model.tied.pop() if where == "closure" else model.tied[0]
    with Objective(model, lambda model: (view + model.bias).sum()) as objective:
        objective.parameters.fill_(3)
        assert objective() == 6
        assert objective.gradient.tolist() == [0, 0, 1 if where == "detached" else 2]
    model.bias.detach().fill_(4)
    assert view.item() == 4


def test_separate_parts_of_one_storage_are_no_tie():
    model = nn.Linear(2, 1)
    nn.utils.vector_to_parameters(torch.arange(3.0), model.parameters())
    assert Objective(model, loss).parameters.tolist() == [0, 1, 2]


def test_a_shared_model_is_warned_of_before_it_moves():
    model = line().share_memory()
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match="shared"):
        Objective(model, loss)
    assert model.weight.is_shared()


def test_a_freed_weight_is_refused():
    model = line()
    model.weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="'weight' has been freed"):
        Objective(model, loss)


@every_storage
def test_a_repair_under_inference_mode_leaves_ordinary_tensors(options):
    model = line()
    objective = Objective(model, loss, **options)
    model.weight.data = torch.full((1, 2), 3.0)
    with torch.inference_mode():
        objective.sync()
    assert objective() == 8 and objective.gradient.tolist() == [4, 4]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_each_storage_starts_on_a_boundary_and_the_layout_is_packed(dtype):
    model = nn.ParameterList(torch.randn(n, dtype=dtype) for n in (3, 1, 0, 5, 8))
    before = torch.cat([p.detach() for p in model])
    objective = Objective(model, print)
    assert torch.equal(objective.parameters, before)
    for tensor in (*model, *(p.grad for p in model)):
        assert tensor.untyped_storage().data_ptr() % 16 == 0
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    assert torch.equal(torch.cat(list(torch.load(file).values())), before)
