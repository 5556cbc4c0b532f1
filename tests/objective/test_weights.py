"""The model and the flat vector stay one, or it is an error."""

import copy
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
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


@every_storage
@pytest.mark.parametrize("decay", [rebind, assign, in_place])
def test_a_decay_after_the_step_loses_neither(decay, options):
    model, expected = line(), 0.0
    with Objective(model, loss, **options) as objective:
        weights, gradient = objective.parameters, objective.gradient
        for _ in range(5):
            objective()
            weights -= 0.25 * gradient
            decay(model)
            expected = (expected - (expected - 1) / 2) / 2
    assert model.weight.tolist() == [[expected] * 2]


WRITES = {
    "in place": lambda flat: flat.fill_(2),
    "a view": lambda flat: flat.view(2, 1).t()[0].copy_(torch.tensor([2, 2])),
    "its data": lambda flat: flat.data.fill_(2),
    "out": lambda flat: torch.add(torch.ones(2, dtype=flat.dtype), 1, out=flat),
    "a list": lambda flat: torch._foreach_copy_(list(flat.split(1)), [torch.tensor([2.0])] * 2),
    "NumPy": lambda flat: flat.numpy()[:].fill(2),
    "copyto": lambda flat: numpy.copyto(flat.numpy(), 2),
    "Julia": lambda flat: seval("x -> (x[1] = x[2] = 2; nothing)")(flat),
    "BLAS": lambda flat: seval("import LinearAlgebra; x -> LinearAlgebra.rmul!(x, eltype(x)(0.5))")(
        flat
    ),
    "lent back": lambda flat: seval("(x, f) -> f(x)")(flat, lambda tensor: tensor.fill_(2)),
    "a thread": lambda flat: seval("x -> wait(Threads.@spawn x .= 2)")(flat),
}


@every_storage
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_each_kind_of_write_reaches_the_model_at_once(write, options):
    model = line(4)
    objective = Objective(model, loss, **options)
    write(objective.parameters)
    assert model.weight.tolist() == [[2, 2]]


@every_storage
def test_python_sees_a_write_as_soon_as_julia_calls_it(options):
    model = line(4)
    look = seval(
        "(obj, f) -> (obj.parameters[1] = 1; first = f(); obj.parameters .= 2; (first, f()))"
    )
    assert look(Objective(model, loss, **options), lambda: model.weight.sum().item()) == (5, 4)


@every_storage
def test_a_write_outlives_an_error_and_its_objective(options):
    model = line(4)
    flat = Objective(model, loss, **options).parameters
    with pytest.raises(JuliaError, match="later"):
        seval('x -> (x .= 2; error("later"))')(flat)
    assert model.weight.tolist() == [[2, 2]]


@copied
def test_a_write_through_a_raw_pointer_arrives_by_sync_or_by_the_next_call(options):
    model = line(4)
    objective = Objective(model, loss, **options)
    array = numpy.from_dlpack(objective.parameters)
    array.flags.writeable or pytest.skip("this NumPy imports only read-only arrays")
    array[:] = 3
    objective.sync()
    assert model.weight.tolist() == [[3, 3]]
    array[:] = 2
    assert objective() == 2


@copied
def test_a_single_element_is_read_as_torch_left_it(options):
    model = line(4)
    first = seval("obj -> (x = obj.parameters; () -> x[1])")(Objective(model, loss, **options))
    model.weight.data.clamp_(max=1)
    assert first() == 1


def test_a_write_that_could_not_see_torchs_is_an_error():
    model = line(4)
    objective = Objective(model, loss)
    write = seval("obj -> (x = obj.parameters; () -> x[1] -= 1)")(objective)
    rebind(model)
    with pytest.raises(RuntimeError, match="without having seen that"):
        write()
    assert model.weight.tolist() == [[2, 2]] and objective() == 2
    write()
    assert model.weight.tolist() == [[1, 2]]


@every_storage
def test_a_write_to_the_vector_of_a_model_that_no_longer_fits_is_an_error(options):
    model = line(4)
    objective = Objective(model, loss, **options)
    model.half()
    assert objective.parameters.tolist() == [4, 4]
    with pytest.raises(RuntimeError, match="the dtype of 'weight' went from"):
        objective.parameters -= 1


@every_storage
def test_a_weight_that_is_frozen_for_a_while_still_takes_steps(options):
    model = line(4)
    objective = Objective(model, loss, **options)
    model.requires_grad_(False)
    objective.parameters -= 1
    assert model.weight.tolist() == [[3, 3]]


@every_storage
def test_aliases_follow_the_weights_in_and_out(options):
    model = nn.Linear(2, 1)
    before = model.state_dict()
    with Objective(model, loss, **options) as objective:
        during = model.state_dict()
        objective.parameters.fill_(3)
        assert before["bias"] == during["bias"] == 3
    model.bias.data.fill_(4)
    assert before["bias"] == during["bias"] == 4


@pytest.mark.parametrize("share", [lambda p: p.detach().numpy(), lambda p: p.share_memory_().data])
def test_weights_that_cannot_move_get_a_copied_vector(share):
    model = line()
    alias, address = share(model.weight), model.weight.data_ptr()
    Objective(model, loss).parameters.fill_(3)
    assert alias.tolist() == [[3, 3]] and model.weight.data_ptr() == address


@copied
def test_a_copied_vector_leaves_the_models_tensors_alone(options):
    model = nn.Linear(2, 1)
    address = model.bias.data_ptr()
    with Objective(model, loss, **options) as objective:
        objective()
        assert model.bias.data_ptr() == address and model.bias.grad is None


@every_storage
def test_safetensors_and_pickles_take_a_model_whose_objective_is_open(options, tmp_path):
    files = pytest.importorskip("safetensors.torch")
    model, other = (nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 5), nn.Linear(5, 5)) for _ in "ab")
    model[2].weight, other[2].weight = model[1].weight, other[1].weight
    with Objective(model, loss, **options) as objective:
        objective.parameters.fill_(2)
        files.save_model(model, tmp_path / "ours")
        files.save_model(other, tmp_path / "other")
        files.load_model(model, tmp_path / "other")
        assert objective.parameters[-1] == other[2].bias[-1]
        stored = pickle.dumps(model)
        assert b"pybridge" not in stored
        torch.testing.assert_close(pickle.loads(stored).state_dict(), other.state_dict())
    files.load_model(other, tmp_path / "ours")
    assert all((p == 2).all() for p in other.parameters())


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


@pytest.mark.parametrize("staged", [False, True])
def test_a_model_that_is_shared_while_its_objective_is_open_trains_in_shared_memory(staged):
    model = nn.Linear(2, 1, bias=False)
    nn.init.ones_(model.weight)
    objective = Objective(model, lambda model: model.weight.square().sum(), staged=staged)
    descend = seval("obj -> (obj.parameters .-= 0.25f0 .* obj.gradient; nothing)")
    model.share_memory()
    theirs = model.weight.detach().numpy()  # which, like another process, cannot follow a move
    assert objective() == 2
    descend(objective)
    assert theirs.tolist() == [[0.5, 0.5]]
    theirs[0, 0] = 4
    assert objective() == 16.25
    descend(objective)
    objective.parameters[1] += 1
    assert theirs.tolist() == [[2, 1.25]]
    objective.close()
    assert model.weight.is_shared() and model.weight.tolist() == [[2, 1.25]]


def test_a_write_to_a_borrowed_weight_is_caught_while_another_thread_computes_too():
    first, second = line(1.0), line(1.0)
    meeting = threading.Barrier(2, timeout=60)

    def written(model):
        value = model.weight.square().sum()
        meeting.wait()
        seval("w -> (w[1] += 1; nothing)")(model.weight)
        meeting.wait()
        return value

    def later(model):
        meeting.wait()
        meeting.wait()
        return loss(model)

    objectives = Objective(first, written), Objective(second, later)
    with ThreadPoolExecutor(2) as pool:
        spoilt, sound = map(pool.submit, objectives)
        assert sound.result() == 0
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            spoilt.result()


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
