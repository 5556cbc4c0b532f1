"""The README's first example, and the script that draws its picture."""

import re

import pytest
from children import EXAMPLES, ROOT, run_julia
from manual import blocks

SCRIPT, STEPS = EXAMPLES / "leak.jl", 80


@pytest.mark.no_julia
def test_the_script_runs_the_readmes_loop():
    script = SCRIPT.read_text(encoding="utf-8")
    lines = [
        line.partition("#")[0].strip()
        for line in blocks(ROOT / "README.md", "julia")[0].splitlines()
    ]
    shared = [line for line in lines if re.search(r"torch|govern!", line)]
    assert len(shared) == 4 and all(line in script for line in shared)


@pytest.mark.slow
@pytest.mark.ecosystem
def test_the_loop_grows_unless_it_is_governed(tmp_path):
    done = run_julia(SCRIPT, tmp_path / "leak.png", STEPS, host="pythoncall")
    sizes = re.findall(r"(\d+) MiB after one step, (\d+) MiB at most", done.stdout)
    plain, governed = (int(peak) - int(first) for first, peak in sizes)
    leaked = 8 * STEPS
    assert plain > leaked / 2 and governed < leaked / 5
    assert (tmp_path / "leak.png").read_bytes().startswith(b"\x89PNG")
