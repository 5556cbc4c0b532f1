"""The Julia tutorial and `examples/finetune.jl`, unchanged, save their last step from a device."""

import importlib
import re

import pytest
from children import EXAMPLES, ROOT, final_loss, run_julia
from manual import blocks, registered_packages

pytestmark = [pytest.mark.slow, pytest.mark.simulated]


@pytest.fixture
def saved():
    pytest.importorskip("transformers")
    return importlib.import_module("on_simulated").loss_of_saved


def test_the_tutorial(saved, tmp_path):
    page = blocks(ROOT / "docs/tutorial-julia.md", "julia")
    text = "The lighthouse keeper writes her optimisers in Julia."
    code = [
        'using PyBridge; PyBridge.pyimport("on_simulated").models_and_tokens()',
        *(block for block in page if not registered_packages(block)),
        f'println(model.device.type, " ", PyBridge.evaluate(obj, encode("{text}")))',
    ]
    device, newest = run_julia("-e", "\n".join(code), cwd=tmp_path).stdout.split()[-2:]
    tokenizer = importlib.import_module("transformers").AutoTokenizer
    tokens = tokenizer.from_pretrained("distilbert/distilgpt2")(text, return_tensors="pt").input_ids
    assert device == "sim" and float(newest) < 2
    assert saved(tmp_path / "tuned", tokens) == pytest.approx(float(newest), rel=1e-4)


@pytest.mark.ecosystem
def test_the_example(saved, tmp_path):
    (text := tmp_path / "text").write_text((ROOT / "LICENSE").read_text() * 3)
    code = 'using PythonCall, PyBridge; pyimport("on_simulated").models(); include(popfirst!(ARGS))'
    done = run_julia(
        "-e", code, EXAMPLES / "finetune.jl", text, 2, tmp_path / "out", host="pythoncall"
    )
    assert final_loss(done) < float(re.search(r"at the start: (.*)", done.stdout)[1]) - 0.03
    held_out = importlib.import_module("language").Text(text).held_out
    assert saved(tmp_path / "out", held_out) == pytest.approx(final_loss(done), rel=1e-4)
