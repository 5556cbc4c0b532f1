"""One answer in every mode: for random rules, for Base's functions, and on a real model."""

import re
import sys

import pytest
import torch
from children import ROOT, need_julia_package, run
from every_mode import compiling
from test_on_device import adamw

import pybridge
from pybridge import JuliaOptimizer, seval
from pybridge._kernels import programs

MODES = [
    {"on_device": on_device, "in_backward": in_backward}
    for on_device in (False, True)
    for in_backward in (False, True)
]


def run_rules(device, *arguments):
    """In a child, since the rules define names, and BFloat16s.jl changes what other tests get."""
    command = [
        sys.executable,
        ROOT / "tests/support/every_mode.py",
        *arguments,
        f"--device={device}",
    ]
    done = run(command, env={"PYBRIDGE_HOST": "direct"})
    compiled, differ = re.search(r"(\d+) compiled programs, (\d+) differ", done.stdout).groups()
    assert differ == "0" and "run unfused" not in done.stderr
    assert (int(compiled) > 0) == (device != "sim")


def test_random_rules_agree_with_plain_julia(device):
    run_rules(device, "0:6")


@pytest.mark.slow
@pytest.mark.ecosystem
def test_random_rules_agree_in_bfloat16_too(device):
    need_julia_package("BFloat16s")
    run_rules(device, "0:12", "--bfloat16")


@pytest.mark.slow
@pytest.mark.parametrize("type", ["Float16", "Float32"])
def test_each_of_bases_functions_is_right_on_hard_values_or_is_refused(device, type):
    if seval("!isdefined(Main, :Operations)"):
        pybridge.include(ROOT / "julia/test/operations.jl")
    compare = seval("Operations.compare")
    # They are never fused, and would keep all the others in their kernel unfused too.
    never_fused = ["expm1", "acosh", "atanh", "acoth", "asech"]
    for count, known in ((1, {"sqrt", "tanh", "isnan"}), (2, {"max", "mod", "isequal", "<"})):
        for is_fused in [False, True][: 1 if device == "sim" else 2]:
            with compiling(is_fused) as fused:
                ran, faults = compare(seval(type), count, device, never_fused * is_fused)
            assert not faults
            assert known <= set(ran) and bool(fused) == is_fused


def test_what_inductor_approximates_badly_is_right_in_a_large_update(device):
    weight = torch.zeros(4, device=device, requires_grad=True)
    weight.grad = torch.full_like(weight, 1e-10)
    rule = seval("(x, dx) -> x .-= expm1.(dx) .+ atanh.(dx)")
    with compiling(True):
        JuliaOptimizer([weight], rule, on_device=True).step()
    assert weight.tolist() == pytest.approx([-2e-10] * 4, rel=1e-6, abs=0)


@pytest.mark.slow
def test_a_kernel_never_meets_a_weight_that_is_less_aligned_than_its_first(monkeypatch):
    """On a GPU, Inductor would run it on a copy. Here the CPU gets that treatment."""
    from torch._inductor import compile_fx, config, utils

    def assumed_aligned(inputs, _static):
        tensors = [(i, x) for i, x in enumerate(inputs) if torch.is_tensor(x) and x.ndim]
        return [i for i, x in tensors if utils.tensor_is_aligned(x)]

    copied = []
    monkeypatch.setattr(compile_fx, "get_input_idxs_to_check", assumed_aligned)
    monkeypatch.setattr(utils, "clone_preserve_strides", lambda x: copied.append(x) or x.clone())
    flat, rule = torch.zeros(30), seval("(x, dx) -> x .-= 7 .* dx .* dx .* dx")
    hidden = torch.from_dlpack(flat[21:26])  # Its storage offset does not show where it lies.
    with compiling(True) as fused, config.patch(force_disable_caches=True):
        for weight in (flat[:5], flat[9:14], hidden):
            weight.grad = torch.ones(5)
            JuliaOptimizer([weight], rule, on_device=True).step()
            assert weight.tolist() == [-7] * 5
    assert fused and not copied and not programs._uncompiled


@pytest.mark.slow
def test_distilgpt2_is_fine_tuned_to_torchs_losses_in_each_mode(accelerator, tmp_path):
    pytest.importorskip("transformers")
    import language

    (tmp_path / "text").write_text((ROOT / "LICENSE").read_text())
    text = language.Text(tmp_path / "text", length=32, batch=2)

    def losses(make):
        model = language.load_model().to(accelerator)
        assert model.lm_head.weight is model.transformer.wte.weight
        optimizer, found = make(model.parameters()), []
        for step in range(4):
            optimizer.zero_grad()
            loss, _ = language.loss(model, text.batch(step))
            loss.backward()
            optimizer.step()
            found.append(loss.item())
        return [*found, language.loss(model, text.batch(0))[0].item()]

    expected = losses(lambda parameters: torch.optim.AdamW(parameters, lr=5e-5))
    assert expected[-1] < expected[0] - 0.5
    for mode in MODES:
        found = losses(lambda parameters: JuliaOptimizer(parameters, adamw(), lr=5e-5, **mode))  # noqa: B023
        print(mode, max(abs(a - b) for a, b in zip(found, expected, strict=True)))
        assert found == pytest.approx(expected, abs=1e-4, rel=0)
