"""Running out of memory, and going on."""

import contextlib
import copy
import random
import sys
import weakref

import numpy
import pytest
import torch
from children import JULIA_HOSTS, PYTHON_HOSTS, ROOT, run_julia_tests, run_python, slow_after_first
from torch import nn

import pybridge
from pybridge._objective.undo import SavedGenerators

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces rlimits")


def too_much():
    return torch.ones(2**50)


@pytest.mark.parametrize(
    "fail",
    [
        too_much,
        lambda: numpy.ones(2**50),
        lambda: pybridge.seval("ones(UInt8, 2^50)"),
        lambda: pybridge.seval("f -> f()")(too_much),
    ],
)
def test_one_retry_with_the_failed_frames_gone(fail):
    watches = []

    def work():
        if watches:
            return watches[0]() is None
        local = torch.ones(1)
        watches.append(weakref.ref(local))
        return fail()

    assert pybridge.retry_on_oom(work) is True


def test_other_errors_are_not_retried():
    attempts = []
    with pytest.raises(RuntimeError, match="size of tensor"):
        pybridge.retry_on_oom(lambda: attempts.append(1) or torch.ones(2) + torch.ones(3))
    assert attempts == [1]


@pytest.mark.no_julia
@pytest.mark.parametrize(
    ("status", "attempts"),
    [
        ("CUBLAS_STATUS_ALLOC_FAILED", 2),
        ("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", 2),
        ("CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", 2),
        ("CUDNN_STATUS_INTERNAL_ERROR_COMPILATION_FAILED", 1),
    ],
)
def test_a_librarys_status_is_retried_if_it_is_about_memory(status, attempts):
    made = []

    def work():
        made.append(None)
        if len(made) == 1:
            raise RuntimeError(f"error: {status}")

    with contextlib.suppress(RuntimeError):
        pybridge.retry_on_oom(work)
    assert len(made) == attempts


def noisy_model():
    torch.manual_seed(0)
    random.seed(0)
    numpy.random.seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))


def noisy_loss(model, forward, backward):
    output = model(torch.randn(6, 3)) * random.random() * numpy.random.rand()
    forward()
    model[0].bias.register_hook(lambda _gradient: backward())
    return output.square().mean()


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("during", ["forward", "backward"])
def test_a_retried_step_equals_an_undisturbed_one(during, staged):
    def step(failures):
        def disturb():
            if failures:
                failures.pop()()

        model = noisy_model()
        objective = pybridge.Objective(model, noisy_loss, staged=staged)
        hooks = (disturb, lambda: None) if during == "forward" else (lambda: None, disturb)
        loss = objective(*hooks)
        assert not failures
        return loss, objective.gradient, model.state_dict(), torch.rand(1)

    torch.testing.assert_close(step([too_much]), step([]), rtol=0, atol=0)


def test_a_second_failure_says_what_holds_the_memory_and_the_model_is_intact():
    hoard = torch.ones(3, 10**7)
    model = noisy_model()
    before = copy.deepcopy(model.state_dict())
    objective = pybridge.Objective(model, noisy_loss)
    with pytest.raises(RuntimeError, match="can't allocate memory") as caught:
        pybridge.retry_on_oom(lambda: objective(too_much, lambda: None))
    assert str(caught.value).count("What holds it") == 1
    assert "hoard" in str(caught.value) and f"{hoard.nbytes / 2**20:.1f} MiB" in str(caught.value)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert objective(lambda: None, lambda: None) > 0


@linux_only
@pytest.mark.parametrize("host", slow_after_first(PYTHON_HOSTS))
def test_an_objective_survives_a_real_limit(host):
    code = """
    import fixtures, torch, pybridge
    torch.set_num_threads(1)
    attempts = []

    def loss(model, elements):
        attempts.append(elements)
        return model(torch.ones(elements)[:2]).sum()

    objective = pybridge.Objective(fixtures.linear_model(), loss)
    step = pybridge.seval("(obj, elements) -> obj(elements)")
    step(objective, 2)
    pybridge.seval("x -> (global hoard = keep(x); nothing)")(torch.ones(150_000_000))
    pybridge.reclaim()
    pybridge.seval("hoard = nothing")
    fixtures.limit_address_space(300_000_000)
    print(step(objective, 125_000_000), len(attempts), objective.gradient.tolist())
    """
    env = {"PYTHONPATH": f"{ROOT}:{ROOT / 'julia/test'}", "PYBRIDGE_GOVERNOR": "off"}
    assert run_python(code, host=host, env=env).stdout == "6.0 3 [1.0, 1.0, 1.0]\n"


@linux_only
@pytest.mark.parametrize("host", slow_after_first(JULIA_HOSTS))
def test_a_julia_script_survives_a_real_limit(host):
    env = {"PYBRIDGE_GOVERNOR": "off"}  # or it would collect before the failure
    run_julia_tests("memory_cases.jl", "out_of_memory", host, host=host, env=env)


@pytest.mark.parametrize("draw", [random.random, lambda: random.gauss(0, 1), numpy.random.randn])
def test_the_random_checkpoint_follows_every_draw(draw):
    for _ in range(700):  # past the point at which a generator renews its words
        checkpoint = SavedGenerators(torch.device("cpu"))
        first = draw()
        checkpoint.restore()
        assert draw() == first


@pytest.mark.parametrize("kind", [numpy.random.MT19937, numpy.random.PCG64])
def test_the_random_checkpoint_follows_a_new_numpy_generator(kind):
    SavedGenerators(torch.device("cpu"))
    former = numpy.random.get_bit_generator()
    numpy.random.set_bit_generator(kind(1))
    try:
        for _ in range(2):
            checkpoint = SavedGenerators(torch.device("cpu"))
            first = numpy.random.rand()
            checkpoint.restore()
            assert numpy.random.rand() == first
    finally:
        numpy.random.set_bit_generator(former)


@pytest.mark.parametrize(
    "write",
    [
        lambda m: m.seen.add_(1),
        lambda m: m.seen.data.add_(1),
        lambda m: setattr(m, "seen", m.seen + 1),
    ],
)
def test_a_step_that_wrote_to_a_cache_is_not_retried(write):
    model = nn.Linear(1, 1)
    model.register_buffer("seen", torch.zeros(()), persistent=False)
    with pytest.raises(RuntimeError, match="can't allocate") as caught:
        pybridge.Objective(model, lambda model: [write(model), too_much()])()
    assert model.seen == 1 and "not tried again" in caught.value.__notes__[0]
