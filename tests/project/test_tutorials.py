"""Each tutorial's blocks run as one program, and fine-tune a pretrained model."""

import functools
import re
import tempfile
from pathlib import Path

import pytest
from children import (
    ROOT,
    has_julia_package,
    need_julia_package,
    project_with,
    run_julia,
    run_python,
)
from manual import blocks, registered_packages

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("language", ["python", "julia"])]


@functools.cache
def outcome(language):
    """Each training run's losses, and the files saved. A block that lacks a package is left out."""
    pytest.importorskip("transformers")
    code = "\n".join(
        block
        for block in blocks(ROOT / f"docs/tutorial-{language}.md", language)
        if all(map(has_julia_package, registered_packages(block)))
    )
    with tempfile.TemporaryDirectory() as folder:
        if language == "python":
            done = run_python(code, cwd=folder)
        else:
            done = run_julia("-e", code, cwd=folder, env=project_with())
        saved = {file.name for file in Path(folder, "tuned").iterdir()}
    runs = []
    for step, loss in re.findall(r"^step (\d+): loss (\S+)$", done.stdout, re.MULTILINE):
        if step == "1":
            runs.append([])
        runs[-1].append(float(loss))
    return runs, saved


def test_a_rule_of_a_few_lines_fine_tunes_the_model(language):
    (losses, *_), saved = outcome(language)
    assert 8 < losses[0] < 10 and losses[-1] < 2  # as the page says
    assert "model.safetensors" in saved


@pytest.mark.ecosystem
def test_a_rule_of_optimisers_jl_takes_its_place(language):
    need_julia_package("Optimisers")
    (_, losses), _ = outcome(language)
    assert losses[-1] < losses[0] / 3
