"""`examples/optimizers`, in every mode, against torch's own or the authors' package or formulas."""

import functools

import pytest
import torch
from children import EXAMPLES, need_julia_package
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from small_runs import (
    assert_resumes,
    distance,
    in_either_place,
    in_every_mode,
    take_steps,
    values_of,
    weights,
)

import pybridge
from benchmarks.device.matrix_rules import Transcribed, galore, soap
from pybridge import JuliaOptimizer, seval

# With one axis longer by only one, a first gradient decides all of SOAP's eigenvectors.
MATRICES = [(6, 7), (5, 4)]
ANY = [*MATRICES, (9,), (2, 3, 4), ()]


@functools.cache
def rule(name):
    pybridge.include(EXAMPLES / f"optimizers/{name}.jl")
    return seval(f"{name}!")


def assert_follows(ours, theirs, within=1e-3, steps=10):
    start = take_steps(theirs, [])
    assert (
        distance(take_steps(ours, range(steps)), take_steps(theirs, range(steps)), start) < within
    )


@in_every_mode
@pytest.mark.parametrize(
    "precision", ["Float32", pytest.param("BFloat16", marks=pytest.mark.ecosystem)]
)
def test_muon(device, mode, precision):
    if not hasattr(torch.optim, "Muon"):
        pytest.skip("this torch has no Muon")
    if precision == "BFloat16":
        need_julia_package("BFloat16s")
        seval("using BFloat16s")
    rule("muon")
    muon = seval(f"(x, dx, state; lr) -> muon!(x, dx, state; lr, precision = {precision})")
    ours = JuliaOptimizer(weights(MATRICES, device), muon, lr=0.02, **mode)
    # torch's iterates in bfloat16, whose own error this is.
    assert_follows(ours, torch.optim.Muon(weights(MATRICES), lr=0.02), within=0.04)


@in_every_mode
def test_adafactor(device, mode):
    ours = JuliaOptimizer(weights(ANY, device), rule("adafactor"), weight_decay=0.1, **mode)
    assert_follows(ours, torch.optim.Adafactor(weights(ANY), weight_decay=0.1))


@in_every_mode
def test_soap(device, mode):
    ours = JuliaOptimizer(weights(MATRICES, device), rule("soap"), every=3, **mode)
    assert_follows(ours, Transcribed(weights(MATRICES), soap, every=3))


@in_every_mode
def test_galore(device, mode):
    ours = JuliaOptimizer(weights(MATRICES, device), rule("galore"), rank=2, every=3, **mode)
    assert_follows(ours, Transcribed(weights(MATRICES), galore, rank=2, every=3))


@in_either_place
def test_prodigy(device, mode):
    def trained(optimizer):
        parameters = optimizer.param_groups[0]["params"]
        for _ in range(25):
            optimizer.zero_grad()
            sum((p - 3).square().sum() for p in parameters).backward()
            optimizer.step()
        return values_of(parameters)

    options = {"weight_decay": 0.01, "d0": 1e-3}
    ours = JuliaOptimizer(weights(ANY, device), rule("prodigy"), together=True, **options, **mode)
    theirs = Prodigy(weights(ANY), **options)
    assert distance(trained(ours), trained(theirs), values_of(weights(ANY))) < 1e-3
    assert theirs.param_groups[0]["d"] > 0.1


@in_every_mode
def test_schedule_free(device, mode):
    options = {"lr": 0.05, "weight_decay": 0.1, "warmup_steps": 3}
    step, switch = rule("schedule_free"), seval("schedule_free_switch!")
    ours = JuliaOptimizer(weights(ANY, device), step, switch=switch, **options, **mode)
    theirs = AdamWScheduleFree(weights(ANY), **options)
    for _ in range(2):
        ours.train()
        theirs.train()
        assert_follows(ours, theirs)
        ours.eval()
        theirs.eval()
        torch.testing.assert_close(take_steps(ours, []), take_steps(theirs, []))


@in_either_place
@pytest.mark.parametrize(
    "name", ["muon", "adafactor", "soap", "galore", "prodigy", "schedule_free"]
)
def test_each_takes_any_tensor_in_few_bits_and_resumes(device, mode, name):
    def make():
        parameters = weights([*ANY, (4, 3, 2, 2)], device, torch.bfloat16)
        parameters[-1].data = parameters[-1].data.contiguous(memory_format=torch.channels_last)
        options = {"together": name == "prodigy", "master_bits": 24, "state_bits": 16}
        return JuliaOptimizer(parameters, rule(name), **options, **mode)

    first, _ = assert_resumes(make)
    assert all(x.isfinite().all() for x in take_steps(first, []))
    assert all(state["pybridge:low"].any() for state in list(first.state.values())[:2])
