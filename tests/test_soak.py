"""A hundredth of the soak, or all of it under `make soak`."""

import pytest
from children import ROOT, run_julia


@pytest.mark.slow
def test_soak(request):
    share = 1 if request.config.getoption("--full-soak") else 0.01
    # glibc then overwrites what is freed, so that a read of it shows.
    env = {"MALLOC_PERTURB_": 165, "JULIA_NUM_THREADS": 4}
    done = run_julia(ROOT / "julia/test/soak.jl", share, env=env, timeout=7200)
    print(done.stdout)
    assert "Test Summary" in done.stdout and "finalizer" not in done.stderr
