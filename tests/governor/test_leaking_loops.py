"""Memory that must come back, in real processes."""

import sys
import threading

import pytest
import torch
from children import (
    JULIA_HOSTS,
    PYTHON_HOSTS,
    ROOT,
    interrupt_when_ready,
    julia_command,
    julia_environment,
    need_julia_package,
    project_with,
    run,
    run_julia_tests,
    run_warm,
    slow,
    slow_after_first,
)

import pybridge

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resident size")


@linux_only
@pytest.mark.parametrize("host", slow_after_first(JULIA_HOSTS))
@pytest.mark.parametrize(
    "case",
    [
        "rebind",
        slow("scoped_passes"),
        slow("governed_passes"),
        "abandoned_borrows",
        slow("large_live_data"),
        "failing_loss",
    ],
)
def test_memory_comes_back(case, host):
    run_julia_tests("memory_cases.jl", case, host, host=host)


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("form", ["function", "top", "copied", "cloned_one_by_one"])
def test_a_dlpack_loop_is_bounded_by_minor_collections(form):
    env = project_with("DLPack", "Optimisers")
    run_julia_tests("dlpack_loop.jl", form, host="pythoncall", env=env)


@pytest.mark.parametrize("host", JULIA_HOSTS)
@pytest.mark.slow
def test_ctrl_c_under_govern_is_survived_20_times_in_20(host):
    command = julia_command(ROOT / "julia/test/memory_cases.jl", "interrupts", host)
    interrupt_when_ready(command, julia_environment(host), times=20)


@linux_only
@pytest.mark.parametrize("host", slow_after_first(PYTHON_HOSTS))
def test_a_python_driver_that_leaks_into_julia_is_bounded_with_no_settings(host):
    code = """
    import psutil, torch, pybridge
    leak = pybridge.seval("x -> (keep(x); nothing)")
    leak(torch.ones(1))
    process = psutil.Process()
    before = process.memory_info().rss
    print(max(leak(torch.ones(10**6)) or process.memory_info().rss for _ in range(1000)) - before)
    """
    assert int(run_warm(code, host=host).stdout) < 400 * 2**20


def test_reclaim_says_what_each_stage_freed():
    # Not here, where what other tests left would be freed too.
    code = """
    import gc, pytest, torch, pybridge
    gc.disable()
    pybridge.seval("1")
    pybridge.reclaim()
    pybridge.seval("x -> (global old = keep(x); GC.gc(); GC.gc(); nothing)")(torch.ones(10**7))
    pybridge.seval("old = nothing")
    cycle = [torch.ones(2 * 10**7)]
    cycle.append(cycle)
    del cycle
    result = pybridge.reclaim()
    assert result.stages["python"] == pytest.approx(8 * 10**7, rel=0.1), result
    # Julia may make a minor collection a full one.
    by_julia = result.stages["julia_minor"] + result.stages["julia_full"]
    assert by_julia == pytest.approx(4 * 10**7, rel=0.1), result
    assert result.freed_bytes == sum(result.stages.values()) - result.stages["caches"]
    assert "python 7" in str(result)
    """
    run_warm(code, env={"PYBRIDGE_GOVERNOR": "off"})


@pytest.mark.no_julia
def test_cleaning_up_starts_neither_julia_nor_cuda():
    code = """
    import gc, weakref, torch, pybridge
    gc.disable()
    pybridge.govern(budget="50 MB")
    assert not pybridge.maybe_reclaim()
    cycle = [torch.ones(10**8)]
    cycle.append(cycle)
    watch = weakref.ref(cycle[0])
    del cycle
    assert pybridge.maybe_reclaim() and watch() is None
    pybridge.reclaim()
    assert not torch.cuda.is_initialized()
    """
    run_warm(code, env={"PYBRIDGE_JULIA": "nowhere"})


def test_reclaim_on_another_thread_collects_in_julia_too():
    pybridge.seval("1")
    before, results = pybridge.stats(), []
    thread = threading.Thread(target=lambda: results.append(pybridge.reclaim()), daemon=True)
    thread.start()
    thread.join(60)
    assert "julia_full" in results[0].stages
    assert pybridge.stats()["full_collections"] > before["full_collections"]


def test_reclaim_empties_a_devices_cache(accelerator):
    pybridge.reclaim()
    module = torch.get_device_module(accelerator)
    before = module.memory_reserved()
    cycle = [torch.ones(10**8, device=accelerator)]
    cycle.append(cycle)
    del cycle
    assert pybridge.reclaim().freed_bytes >= 4 * 10**8
    assert module.memory_reserved() == before


@pytest.mark.slow
def test_the_benchmark_runs():
    need_julia_package("PythonCall")
    options = ["--steps=10", "--workloads=mlp", "--ways", "torch", "govern"]
    done = run(
        [sys.executable, "-m", "benchmarks.governor", *options], cwd=ROOT, env={"COLUMNS": 200}
    )
    assert "govern!()" in done.stdout and "pure PyTorch" in done.stdout


@pytest.mark.slow
def test_the_benchmark_against_collections_by_hand_runs():
    options = ["--steps=10", "--workloads=activations", "--forms=top", "--ways", "full", "govern"]
    env = project_with("PythonCall", "DLPack", "Optimisers") | {"COLUMNS": 200}
    done = run([sys.executable, "-m", "benchmarks.rivals", *options], cwd=ROOT, env=env)
    assert "govern!()" in done.stdout and "1 full" in done.stdout
