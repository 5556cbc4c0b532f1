"""Training with an Objective goes on in a new process, to the same bits."""

import functools

import pytest
import torch
from children import ROOT, UNOPTIMISED, need_julia_package, project_with, run_julia, run_warm, slow
from test_on_device import with_gradients

from pybridge import JuliaOptimizer, seval
from pybridge._kernels import launches, programs

DRIVER = """
import sys, torch, pybridge
from torch import nn

stage, folder, setup, update = sys.argv[1:]
start, step, get_rng, set_rng = pybridge.seval(f'''
    using Random
    {setup}, {update}, () -> copy(Random.default_rng()), rng -> copy!(Random.default_rng(), rng)
''')

def train(obj, state):
    for _ in range(4):
        obj(torch.randn(5, 3))
        step(state, obj)

for number, (dtype, on_device) in enumerate([(torch.bfloat16, False), (torch.float32, True)]):
    file = f"{folder}/{number}"
    layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 1)
    model = nn.Sequential(*layers).to(dtype)
    loss = lambda model, x: model(x.to(dtype)).square().mean()
    obj = pybridge.Objective(model, loss, dtype=torch.float32, on_device=on_device)
    if stage == "first":
        state = start(obj)
        train(obj, state)
        obj.sync()
        saved = model.state_dict(), obj.parameters, state, torch.get_rng_state(), get_rng()
        torch.save(saved, file)
    else:
        tensors, parameters, state, torch_rng, rng = torch.load(file, weights_only=False)
        model.load_state_dict(tensors)
        obj.parameters = parameters
        torch.set_rng_state(torch_rng)
        set_rng(rng)
    before = obj.parameters.clone()
    train(obj, state)
    obj.sync()
    result = obj.parameters, model.state_dict()
    assert not obj.parameters.equal(before)
    if stage == "first":
        torch.save(result, file + ".end")
    torch.testing.assert_close(result, torch.load(file + ".end"), rtol=0, atol=0)
"""

NOISY = (
    "obj -> Ref(zero(obj.parameters))",
    """function (v, obj)
        v[] .= 0.9f0 .* v[] .+ obj.gradient .+ randn!(similar(v[]))
        obj.parameters .-= 0.001f0 .* v[]
        return nothing
    end""",
)
ADAM = (
    "(@eval(using Optimisers); obj -> Optimisers.setup(Adam(0.01), obj.named_parameters))",
    "(state, obj) -> (Optimisers.update!(state, obj.named_parameters, obj.named_gradients); 0)",
)


@pytest.mark.parametrize(
    "rule",
    [pytest.param(NOISY, id="own"), pytest.param(ADAM, marks=pytest.mark.ecosystem, id="Adam")],
)
def test_from_python(rule, tmp_path):
    if rule is ADAM:
        need_julia_package("Optimisers")
    for stage in ("first", "second"):
        run_warm(DRIVER, stage, tmp_path, *rule)


@pytest.mark.parametrize(
    "packages",
    [
        slow((), id="own"),
        pytest.param(("Optimisers",), marks=pytest.mark.ecosystem, id="Optimisers"),
    ],
)
def test_from_julia(packages, tmp_path):
    env = project_with(*packages)
    for stage in ("first", "second"):
        run_julia(
            UNOPTIMISED, ROOT / "tests/support/resume.jl", stage, tmp_path, *packages, env=env
        )


def test_a_serialized_torch_array_keeps_its_device_its_layout_and_its_identity(device):
    restored = seval("""
    import Serialization
    function (tensor)
        a, io = PyBridge.TorchArray(tensor), IOBuffer()
        Serialization.serialize(io, (a, a))
        b, c = Serialization.deserialize(seekstart(io))
        c .+= 1
        return b
    end""")
    whole = torch.arange(48.0, device=device).view(2, 3, 2, 4)
    channels_last = whole.contiguous(memory_format=torch.channels_last)
    for tensor in (whole, channels_last, whole[1, :, :, ::2], whole[:0], whole.sum()):
        found = restored(tensor)
        torch.testing.assert_close(found, tensor + 1)
        assert not tensor.numel() or found.stride() == (tensor + 1).stride()


def test_what_was_compiled_earlier_does_not_choose_the_kernel(monkeypatch):
    """A compiled kernel rounds otherwise, and a new process has compiled nothing."""
    fused = []

    def noting(function, width):
        return lambda shape, operands, scalars: fused.append(len(operands[0])) or False

    monkeypatch.setattr(programs, "Compiled", noting)
    monkeypatch.setattr(programs, "_program", functools.cache(programs.Program))
    rule = seval("(x, dx) -> x .-= sqrt.(abs2.(dx) .+ 1) ./ 8")
    for sizes in ([5000], [5000, launches.COMPILE_FROM], [5000]):
        JuliaOptimizer(with_gradients("cpu", *sizes), rule, on_device=True).step()
    assert fused == [5000, launches.COMPILE_FROM]
