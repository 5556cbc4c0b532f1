"""The main job: gradients in PyTorch, Adam in Julia."""

import json
import statistics
import sys

import measure
import pytest
import unet
from children import (
    EXAMPLES,
    JULIA_HOSTS,
    PYTHON_HOSTS,
    UNOPTIMISED,
    final_loss,
    python_host,
    run,
    run_julia,
    slow_after_first,
)

STEPS, SIZE = 200, 8


@pytest.fixture(scope="module")
def torch_loss():
    losses = []
    measure.train_in_torch(
        lambda step: unet.volumes(step, SIZE),
        lambda loss: losses.append(loss) or len(losses) == STEPS,
    )
    assert losses[-1] < losses[0] / 3
    return losses[-1]


@pytest.mark.parametrize("host", slow_after_first(PYTHON_HOSTS))
def test_a_python_driver_reaches_pytorchs_loss(host, torch_loss):
    command = [sys.executable, EXAMPLES / "train.py", "--steps", STEPS, "--size", SIZE]
    done = run(command, env=python_host(host) | {"OMP_NUM_THREADS": 1})
    assert final_loss(done) == pytest.approx(torch_loss, rel=1e-4)


@pytest.mark.parametrize("host", slow_after_first(JULIA_HOSTS))
def test_a_julia_script_reaches_pytorchs_loss(host, torch_loss):
    done = run_julia(
        UNOPTIMISED, EXAMPLES / "train.jl", STEPS, SIZE, host=host, env={"OMP_NUM_THREADS": 1}
    )
    assert final_loss(done) == pytest.approx(torch_loss, rel=1e-4)


def measured(way, steps, cap_mib=1024):
    # glibc otherwise adapts this threshold, and the peak then varies from run to run.
    env = python_host("direct") | {"MALLOC_MMAP_THRESHOLD_": 65536}
    command = [sys.executable, EXAMPLES / "measure.py", way, steps, 24, cap_mib]
    return json.loads(run(command, env=env).stdout)


@pytest.mark.skipif(sys.platform != "linux", reason="the peak can be reset only on Linux")
@pytest.mark.slow
def test_memory_is_flat_and_as_low_as_pytorchs_with_no_collection():
    bridge = measured("scoped", 2000)
    resident = bridge["resident_mib"]
    assert (bridge["steps"], bridge["collections"]) == (2000, 0)
    assert 0 < bridge["julia_bytes_a_step"] < 4096
    # A batch left at each step would be hundreds.
    assert statistics.median(resident[-200:]) - statistics.median(resident[100:300]) < 3
    assert bridge["peak_mib"] <= 1.1 * measured("torch", 200)["peak_mib"]


@pytest.mark.slow
def test_the_same_loop_without_a_scope_grows_until_the_cap():
    assert measured("unscoped", 2000, cap_mib=64)["steps"] < 200


def test_the_demo_prints_its_table():
    done = run(
        [sys.executable, EXAMPLES / "demo.py", "--steps=3", "--size=8"], env={"COLUMNS": 200}
    )
    rows = [line.split("│") for line in done.stdout.splitlines() if "│" in line]
    assert [row[1].strip() for row in rows] == list(measure.WAYS.values())
    losses = [float(row[3]) for row in rows]
    assert losses == pytest.approx([losses[0]] * 3, abs=1e-5)
