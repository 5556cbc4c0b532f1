"""Each tutorial's blocks run as one program, which fine-tunes a model and prints what is shown."""

import functools
import re
import tempfile
from pathlib import Path

import pytest
import torch
from children import (
    ROOT,
    has_julia_package,
    need_julia_package,
    project_with,
    run_julia,
    run_python,
)
from manual import FENCED, registered_packages

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("language", ["python", "julia"])]

STEP = re.compile(r"^step (\d+): loss (\S+)$", re.MULTILINE)


@functools.cache
def program(language):
    """The page's code, and the indented lines of output that follow its blocks.

    A block that lacks a package is left out, with its output.
    """
    _, *parts = FENCED.split((ROOT / f"docs/tutorial-{language}.md").read_text(encoding="utf-8"))
    code, shown = [], []
    for kind, block, after in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        if kind == language and all(map(has_julia_package, registered_packages(block))):
            code.append(block)
            shown += re.findall(r"^    (.*)", after, re.MULTILINE)
    return "\n".join(code), "\n".join(shown)


@functools.cache
def outcome(language):
    """What the program prints, and the files that it saves."""
    pytest.importorskip("transformers")
    code, _ = program(language)
    with tempfile.TemporaryDirectory() as folder:
        if language == "python":
            done = run_python(code, cwd=folder)
        else:
            done = run_julia("-e", code, cwd=folder, env=project_with())
        return done.stdout, {file.name for file in Path(folder, "tuned").iterdir()}


def losses_of_each_run(printed):
    runs = []
    for step, loss in STEP.findall(printed):
        if step == "1":
            runs.append([])
        runs[-1].append(float(loss))
    return runs


def check_output(language, device):
    printed, _ = outcome(language)
    shown = program(language)[1].replace("device: cpu", f"device: {device}")
    assert STEP.sub(r"\1", printed).splitlines() == STEP.sub(r"\1", shown).splitlines()
    # Another processor may round the last digit the other way.
    expected = [pytest.approx(losses, abs=0.015) for losses in losses_of_each_run(shown)]
    assert losses_of_each_run(printed) == expected


def test_a_rule_of_a_few_lines_fine_tunes_the_model(language):
    printed, saved = outcome(language)
    losses, *_ = losses_of_each_run(printed)
    assert 8 < losses[0] < 10 and losses[-1] < 2
    assert "model.safetensors" in saved


@pytest.mark.ecosystem
def test_a_rule_of_optimisers_jl_takes_its_place(language):
    need_julia_package("Optimisers")
    _, losses = losses_of_each_run(outcome(language)[0])
    assert losses[-1] < losses[0] / 3


def test_the_page_shows_what_the_program_prints(language):
    has_device = torch.accelerator.is_available()
    check_output(language, torch.accelerator.current_accelerator().type if has_device else "cpu")


@pytest.mark.simulated
def test_the_program_finds_a_device_and_prints_the_same_there(language):
    check_output(language, "sim")
