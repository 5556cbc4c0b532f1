"""Objective, against plain torch on a copy of the same model."""

import copy
import io
import pickle
import weakref

import pytest
import torch
from torch import nn

import pybridge
from pybridge import JuliaError, Objective, seval

both_modes = pytest.mark.parametrize("staged", [False, True])


class Everything(nn.Module):
    """Batch norm, frozen, unused and tied weights, a sparse embedding and an LSTM."""

    def __init__(self, device="cpu"):
        super().__init__()
        has_all = device != "sim"  # which has no kernels for sparse tensors or LSTMs
        self.embed = nn.Embedding(7, 4, sparse=has_all)
        self.lstm = (nn.LSTM if has_all else nn.RNN)(4, 4, batch_first=True)
        self.norm = nn.BatchNorm1d(4)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.first, self.second, self.unused = (nn.Linear(4, 4) for _ in range(3))
        self.second.weight = self.first.weight

    def forward(self, tokens):
        x = self.lstm(self.embed(tokens.to(self.embed.weight.device)))[0][:, -1]
        return self.second(self.first(self.frozen(self.norm(x))).tanh())


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


def loss(model, x):
    return model(x).square().mean()


X = torch.linspace(-1, 2, 15).reshape(5, 3).square()


def state(model):
    return copy.deepcopy(model.state_dict())


def assert_agrees(objective, reference, *batch, loss=loss):
    reference.zero_grad()
    expected = loss(reference, *batch)
    expected.backward()
    assert objective(*batch) == pytest.approx(expected.item(), rel=1e-5)
    for name, span in objective.layout.items():
        parameter = reference.get_parameter(name)
        grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
        torch.testing.assert_close(objective.gradient[span].cpu(), grad.flatten().cpu())


def descend(objective, reference):
    objective.parameters -= 0.1 * objective.gradient
    with torch.no_grad():
        for parameter in reference.parameters():
            if parameter.grad is not None:
                parameter -= 0.1 * parameter.grad.to_dense()


@pytest.mark.parametrize(
    ("device", "staged"),
    [
        ("cpu", False),
        ("cpu", True),
        pytest.param("sim", None, marks=pytest.mark.simulated),
        pytest.param("cuda", None, marks=pytest.mark.gpu),
    ],
)
def test_gradients_and_statistics_equal_plain_torchs(device, staged):
    torch.manual_seed(0)
    model = Everything(device).to(device)
    reference = copy.deepcopy(model)
    with Objective(model, loss, staged=staged) as objective:
        assert not {"frozen.weight", "second.weight"} & objective.layout.keys()
        assert objective.parameters.is_cpu and not objective.parameters.is_pinned()
        for _ in range(3):
            assert_agrees(objective, reference, torch.randint(7, (5, 3)))
            descend(objective, reference)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert model.first.weight is model.second.weight


def test_the_flat_vectors_alias_the_model_and_persist():
    model = small()
    objective = Objective(model, loss)
    parameters, gradient = objective.parameters, objective.gradient
    objective(X)
    assert objective.parameters is parameters and objective.gradient is gradient
    assert model[2].bias.data_ptr() == parameters[-1:].data_ptr()
    assert model[2].bias.grad.data_ptr() == gradient[-1:].data_ptr()
    objective.parameters = torch.zeros_like(parameters)
    assert not model[0].weight.any()
    with pytest.raises(ValueError, match="29 elements"):
        objective.parameters = torch.zeros(1)


@pytest.mark.simulated
def test_a_staged_step_copies_once_each_way_and_waits_a_few_times(simulated):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(20))).to("sim")
    objective, x = Objective(model, loss), torch.ones(2, 512, device="sim")
    step = seval("obj -> (obj.parameters .-= obj.gradient ./ 8; nothing)")
    for call in (lambda: objective(x), lambda: objective.accumulate([(x,)] * 4)):
        with simulated.counting() as seen:
            call()
            step(objective)
        assert 1 <= seen.d2h_bytes / objective.parameters.nbytes < 1.1
        assert seen.h2d_bytes / objective.parameters.nbytes == 1
        assert seen.waits < 20


@pytest.mark.simulated
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("count", [1, 3])
def test_the_devices_peak_is_no_more_than_sgds(count, dtype):
    def peak(train):
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(16))).to("sim", dtype)
        torch.accelerator.reset_peak_memory_stats()
        train(model, [(torch.ones(8, 256, dtype=dtype, device="sim"),)] * count)
        return torch.accelerator.max_memory_allocated()

    def sgd(model, batches):
        optimizer = torch.optim.SGD(model.parameters(), 0.125)
        for _ in range(2):
            optimizer.zero_grad()
            for batch in batches:
                loss(model, *batch).backward()
            optimizer.step()

    def ours(model, batches):
        with Objective(model, loss, dtype=torch.float32) as objective:
            for _ in range(2):
                objective.accumulate(batches) if count > 1 else objective(*batches[0])
                objective.parameters -= objective.gradient / 8

    assert peak(ours) <= peak(sgd)


def doubled(model):
    return {k: v * 2 for k, v in model.state_dict().items()}


def swap(model):
    norm = model[1]
    norm.weight.data, norm.bias.data = norm.bias.data, norm.weight.data


@both_modes
@pytest.mark.parametrize(
    "disturb",
    [
        lambda model: model.zero_grad(),
        lambda model: model.load_state_dict(doubled(model)),
        lambda model: model.load_state_dict(doubled(model), assign=True),
        lambda model: model.double().float(),
        lambda model: model.share_memory(),
        lambda model: nn.utils.vector_to_parameters(torch.arange(29.0).cos(), model.parameters()),
        swap,
    ],
)
def test_broken_aliasing_is_repaired(disturb, staged):
    model, reference = small(), small()
    objective = Objective(model, loss, staged=staged)
    assert_agrees(objective, reference, X)
    disturb(model), disturb(reference)
    for _ in range(2):
        assert_agrees(objective, reference, X)
        descend(objective, reference)


def test_the_flat_tensor_cannot_be_moved_from_under_the_model():
    model = small()
    objective = Objective(model, loss)
    with pytest.raises(RuntimeError, match="cut this tensor off"):
        objective.parameters.share_memory_()
    objective.parameters.data = torch.ones(29)
    assert seval("obj -> sum(obj.parameters)")(objective) == 29 and model[0].weight.all()


@both_modes
def test_a_forward_pass_that_repoints_weights_loses_no_step(staged):
    def clipping(model, x):
        model.zero_grad()
        model[0].weight.data = model[0].weight.data.clamp(-0.4, 0.4)
        return loss(model, x)

    model, reference = small(), small()
    objective = Objective(model, clipping, staged=staged)
    for _ in range(3):
        assert_agrees(objective, reference, X, loss=clipping)
        descend(objective, reference)


def test_a_hook_that_replaces_a_gradient_is_followed():
    model = small()
    objective = Objective(model, loss)
    model[2].bias.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", torch.ones(1)))
    objective(X)
    assert objective.gradient[-1] == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: model.double(), "dtype of '0.weight' went from"),
        (lambda model: model.append(nn.Linear(1, 1)), "3.weight"),
        (lambda model: model[0].requires_grad_(False), "frozen or unfrozen: 0.bias"),
        (lambda model: Objective(model[0], loss), "second Objective"),
    ],
)
def test_what_cannot_be_repaired_is_refused(change, cause):
    model = small()
    objective = Objective(model, loss)
    change(model)
    before = state(model)
    with pytest.raises(RuntimeError, match=cause):
        objective(X)
    objective.close()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_an_outer_autocast_or_no_grad_does_no_harm():
    objective = Objective(nn.Linear(3, 1), loss)
    with torch.autocast("cpu"), torch.no_grad():
        assert objective(X) > 0
        objective.parameters.zero_()
        assert objective(X) == 0


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("use", [Objective.__call__, Objective.evaluate])
def test_the_callers_grad_mode_outlasts_a_loss_that_changes_it(use, outer):
    def meddling(model, index):
        value = model(X)
        torch.set_grad_enabled(not outer)
        return value[index]

    objective = Objective(nn.Linear(3, 1), meddling)
    with torch.set_grad_enabled(outer):
        with pytest.raises(IndexError):
            use(objective, 9)
        assert torch.is_grad_enabled() == outer


def test_a_container_given_twice_from_julia_crosses_once():
    objective = Objective(nn.Linear(3, 1), lambda model, a, b: model.bias.sum() * 0 + (a is b))
    assert seval("obj -> (items = Any[1]; obj(items, items))")(objective) == 1


def test_channels_last_is_kept():
    model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    before = state(model)
    with Objective(model, loss) as objective:
        objective(torch.ones(1, 3, 4, 4))
        assert model.weight.grad.is_contiguous(memory_format=torch.channels_last)
    assert model.weight.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(model.state_dict(), before)


def test_saving_one_layer_writes_only_that_layer():
    model = nn.Sequential(nn.Linear(500, 500), nn.Linear(2, 2))
    with Objective(model, loss):
        file = io.BytesIO()
        torch.save(model[1].state_dict(), file)
    assert file.tell() < 10_000


def on_one_storage():
    model = nn.Linear(2, 2)
    model.other = nn.Parameter(model.weight.data[0])
    return model


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nn.ParameterList([torch.ones(1), torch.ones(1) * 1j]), "mixed dtypes"),
        (lambda: nn.Sequential(nn.Linear(1, 1), nn.LazyLinear(1)), "lazy module"),
        (lambda: nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1, device="meta")), "meta device"),
        (lambda: nn.Linear(1, 1).requires_grad_(False), "no parameter that requires"),
        (on_one_storage, "on one storage"),
    ],
)
def test_an_unfit_model_is_refused_untouched(make, cause):
    model = make()
    first = next(model.parameters())
    address = first.data_ptr()
    with pytest.raises(ValueError, match=cause):
        Objective(model, loss)
    assert (first.data_ptr(), first.grad) == (address, None)


@both_modes
@pytest.mark.parametrize(
    ("finish", "error", "cause"),
    [
        (lambda y: y, ValueError, r"must be a scalar, but has shape \(5, 1\)"),
        (lambda y: y.sum().item(), TypeError, "returned a float"),
        (lambda y: y.sum().detach(), ValueError, "does not depend"),
        (lambda y: y.sum() * 1j, ValueError, "must be real"),
        (lambda y: y[9], IndexError, "out of bounds"),
    ],
)
def test_a_bad_loss_leaves_the_model_as_it_was(finish, error, cause, staged):
    model = small()
    objective = Objective(model, lambda model, finish: finish(model(X)), staged=staged)
    objective(torch.sum)
    before = state(model)
    with pytest.raises(error, match=cause):
        objective(finish)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not objective.gradient.any()


def test_wrong_arguments():
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, not a list"):
        Objective([], loss)
    with pytest.raises(TypeError, match="must be a function"):
        Objective(small(), torch.ones(()))
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(Objective(small(), loss))


def test_in_julia_it_is_julias_objective():
    model = small()
    objective = Objective(model, loss)
    step = seval("""
    function (obj::Objective)
        parameters = obj.parameters
        return x -> (obj(x); parameters .-= 0.1f0 .* obj.gradient; nothing)
    end
    """)(objective)
    reference = small()
    step(X)
    loss(reference, X).backward()
    torch.testing.assert_close(
        model[0].weight, reference[0].weight - 0.1 * reference[0].weight.grad
    )
    assert seval("identity")(objective) is objective
    objective.close()
    with pytest.raises(JuliaError, match="closed"):
        step(X)


@pytest.mark.usefixtures("no_collector")
def test_close_gives_ordinary_weights_back_and_pins_nothing():
    model, before = small(), pybridge.stats()
    with Objective(model, loss) as objective:
        seval("(obj, x) -> obj(x)")(objective, X)
    assert pybridge.stats() == before
    assert all(p.untyped_storage().resizable() and p.grad is None for p in model.parameters())
    watch = weakref.ref(model)
    del model
    assert watch() is None
    with pytest.raises(RuntimeError, match="closed"):
        objective(X)


def test_an_objective_that_was_never_closed_is_collected():
    model = small()
    watch = weakref.ref(model)
    seval("obj -> nothing")(Objective(model, loss))
    del model
    pybridge.reclaim()
    assert watch() is None


class Trainer(nn.Sequential):
    def penalised(self, model, x):
        return loss(model, x) + self.objective.parameters.square().sum()


@pytest.mark.parametrize("options", [{}, {"staged": True}, {"on_device": True}])
@pytest.mark.parametrize("referrer", ["loss", "model"])
def test_one_is_collected_though_its_loss_or_its_model_refers_to_it(referrer, options):
    trainer = Trainer(small())
    model = trainer if referrer == "model" else trainer[0]
    trainer.objective = Objective(model, trainer.penalised, **options)
    step = seval("(obj, x) -> (value = obj(x); obj.parameters .-= 0.01f0 .* obj.gradient; value)")
    first = step(trainer.objective, X)
    pybridge.reclaim()
    assert step(trainer.objective, X) < first
    watch = weakref.ref(model)
    del model, trainer
    pybridge.reclaim()
    assert watch() is None and pybridge.stats()["borrowed"] == 0


def test_julia_gets_the_same_objective_whatever_is_collected_between_calls():
    objective = Objective(small(), loss)
    has_my_vector = seval("obj -> (x = obj.parameters; other -> other.parameters === x)")(objective)
    pybridge.reclaim()
    assert has_my_vector(objective)
    is_mine = seval("obj -> other -> other === obj")(objective)
    pybridge.reclaim()
    assert is_mine(objective)
    call, expected = seval("obj -> x -> obj(x)")(objective), objective(X)
    del objective, is_mine
    pybridge.reclaim()
    assert call(X) == expected


def test_one_stays_closed_in_julia_after_a_collection():
    with Objective(small(), loss) as objective:
        seval("obj -> nothing")(objective)
        pybridge.reclaim()
    assert pybridge.stats()["borrowed"] == 0
    pybridge.reclaim()
    with pytest.raises(JuliaError, match="is closed"):
        seval("(obj, x) -> obj(x)")(objective, X)


@pytest.mark.parametrize("staged", [False, True])
def test_a_vector_that_outlives_the_model_still_writes_to_its_parameters(staged):
    model = nn.Linear(2, 1)
    weight, vector = model.weight, Objective(model, loss, staged=staged).parameters
    del model
    vector.fill_(3)
    vector[:1] = 4
    assert weight.tolist() == [[4, 3]]
