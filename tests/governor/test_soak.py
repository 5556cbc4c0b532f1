"""Long runs: a short part of each, or all of it under `make soak`."""

import sys

import pytest
from children import (
    ROOT,
    julia_command,
    julia_environment,
    python_host,
    run,
    run_julia,
    slow,
)

# glibc then overwrites what is freed, so that a read of it shows.
ENV = {"MALLOC_PERTURB_": 165, "JULIA_NUM_THREADS": 4}


@pytest.mark.slow
def test_soak(request):
    share = 1 if request.config.getoption("--full-soak") else 0.01
    done = run_julia(ROOT / "julia/test/soak.jl", share, env=ENV, timeout=7200)
    print(done.stdout)
    assert "Test Summary" in done.stdout and "finalizer" not in done.stderr


@pytest.mark.parametrize(
    "host", ["python-direct", *map(slow, ["python-juliacall", "julia-direct", "julia-pythoncall"])]
)
def test_random_operations_on_threads_match_the_model(request, host):
    is_long = host == "python-direct" and request.config.getoption("--full-soak")
    call = f"run({request.config.getoption('--soak-seed')}, {'10, 3600' if is_long else 3})"
    first, name = host.split("-")
    if first == "python":
        command, env = [sys.executable, "-c", f"import stress; stress.{call}"], python_host(name)
    else:
        module = "PyBridge" if name == "direct" else "PythonCall"
        code = f'using {module}, PyBridge; {module}.pyimport("stress").{call}'
        command, env = julia_command("-e", code), julia_environment(name)
    env |= ENV | {"PYTHONPATH": ROOT / "julia/test"}
    done = run(command, env=env, timeout=4000 if is_long else 400)
    print(done.stdout)
    assert "'release_while_pinned'" in done.stdout and "finalizer" not in done.stderr
