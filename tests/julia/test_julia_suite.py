"""The Julia package's own tests, and its extensions."""

import os

import pytest
from children import (
    JULIA_HOSTS,
    UNOPTIMISED,
    empty_registry,
    project_with,
    run_julia,
    run_julia_tests,
    slow_after_first,
)

import pybridge


@pytest.mark.parametrize("host", slow_after_first(JULIA_HOSTS))
@pytest.mark.parametrize("part", ["rest", "lifetime"])
def test_julia_suite(part, host):
    # With MALLOC_PERTURB_, a read of freed memory shows.
    env = {"MALLOC_PERTURB_": "165", "JULIA_NUM_THREADS": 2}
    flags = [] if part == "lifetime" else [UNOPTIMISED]  # the optimiser decides what is rooted
    run_julia_tests("runtests.jl", host, part, flags=flags, host=host, env=env)


def test_pycall_extension():
    run_julia_tests("pycall.jl", flags=[UNOPTIMISED], host="pycall")


def run_with_package(name, code):
    return run_julia(UNOPTIMISED, "-e", f"using {name}, PyBridge; {code}", env=project_with(name))


def test_bfloat16_is_exact_with_its_package():
    code = """
    torch = PyBridge.pyimport("torch")
    h = borrow(torch.tensor((1.5, -3.0); dtype = torch.bfloat16))
    print(eltype(h) === BFloat16, Float32.(h), lend(BFloat16[0.25]).__repr__())
    """
    printed = run_with_package("BFloat16s", code).stdout
    assert printed == "trueFloat32[1.5, -3.0]tensor([0.2500], dtype=torch.bfloat16)"


@pytest.mark.ecosystem
@pytest.mark.slow
def test_aqua(tmp_path):
    # Its check for persistent tasks runs Pkg, in a child process too.
    depots = [*pybridge.seval("Any[DEPOT_PATH...]"), str(empty_registry(tmp_path))]
    env = project_with("Aqua") | {
        "JULIA_PKG_SERVER": "",
        "JULIA_DEPOT_PATH": os.pathsep.join(depots),
    }
    done = run_julia("-e", "using Aqua, PyBridge; Aqua.test_all(PyBridge)", env=env)
    assert "Persistent tasks" in done.stdout


def test_a_handle_in_a_precompiled_constant_is_refused(tmp_path):
    (tmp_path / "Eager.jl").write_text(
        'module Eager\nusing PyBridge\nconst H = borrow(PyBridge.pyimport("numpy").ones(2))\nend'
    )
    done = run_julia("-e", "push!(LOAD_PATH, ARGS[1]); using Eager", tmp_path, status=1)
    assert "cannot be used during precompilation" in done.stdout + done.stderr
