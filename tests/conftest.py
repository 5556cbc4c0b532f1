import gc
import importlib
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

import pybridge

pytest.register_assert_rewrite("children")
torch.set_num_threads(1)
# For the children too: the threads of a pool spin, on cores that other tests need.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")
    parser.addoption("--full-soak", action="store_true", help="run all of the soak, not 1%%")
    parser.addoption("--soak-seed", type=int, default=0, help="for the random operations")
    parser.addoption("--need-gpu", action="store_true", help="stop if torch has no CUDA device")
    parser.addoption("--simulated", action="store_true", help="only the simulated device's tests")


CAN_SIMULATE = sys.platform == "linux" and shutil.which("g++") and torch.__version__ >= "2.13"


def pytest_configure(config):
    if config.getoption("--need-gpu") and not torch.cuda.is_available():
        raise pytest.UsageError(f"torch {torch.__version__} sees no CUDA device.")
    if config.getoption("--simulated") and CAN_SIMULATE:
        importlib.import_module("simulated_device")
        here = Path(__file__).parent / "support"
        path = [here, here / "autoload", *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ["PYTHONPATH"] = os.pathsep.join(map(str, path))


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("--simulated"):
        terminalreporter.write_line("The simulated device's tests run apart, under --simulated.")


def pytest_collection_modifyitems(config, items):
    wanted = config.getoption("--simulated")
    items[:] = [item for item in items if bool(item.get_closest_marker("simulated")) == wanted]
    # The slow ones first, so that no worker begins one when the others have finished.
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_collection_finish():
    # What has been imported is never garbage, and walking it is most of the cost of a collection.
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("simulated") and not CAN_SIMULATE:
        pytest.skip("the simulated device needs Linux, g++ and torch 2.13 or later")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", report.longrepr[2].removeprefix("Skipped: ")
    return report


@pytest.fixture(autouse=True)
def settled_ledger():
    """No garbage of an earlier test is in the ledger, to be counted or to go in the middle."""

    def holds_any():
        ledger = pybridge.stats()
        return ledger["borrowed"] or ledger["lent"]

    if holds_any():
        gc.collect()
    if holds_any():
        # An idle thread of Julia's holds the last task that it ran, with all that it captured.
        pybridge.seval("Threads.@threads :static for _ in 1:Threads.nthreads() end")
        pybridge.reclaim()


@pytest.fixture(autouse=True)
def julia_only_if_declared(request, monkeypatch):
    """Keeps the marker `no_julia` true: the test's children find no Julia."""
    if request.node.get_closest_marker("no_julia"):
        monkeypatch.setenv("PYBRIDGE_JULIA", "marked-no_julia")


_ACCELERATORS = [
    pytest.param("sim", marks=pytest.mark.simulated),
    pytest.param("cuda", marks=pytest.mark.gpu),
]
_OTHER = [name for name in ("mps", "xpu") if getattr(torch, name).is_available()]


@pytest.fixture(params=["cpu", *_ACCELERATORS, *_OTHER])
def device(request):
    """Each kind that is present, so that the CPU runs the same test."""
    return request.param


@pytest.fixture(params=_ACCELERATORS)
def accelerator(request):
    """A device with streams and a cache of memory."""
    return request.param


@pytest.fixture(autouse=True)
def simulated(request):
    """The simulated device's module, for a test that is marked so. A race on it fails the test."""
    if not request.node.get_closest_marker("simulated"):
        yield None
        return
    module = importlib.import_module("simulated_device")
    with module.counting() as seen:
        yield module
    assert seen.races == 0


@pytest.fixture
def no_collector():
    """Neither collector can run, and the governor forgets the growth that earlier tests caused."""
    pybridge.govern(False)
    pybridge.seval("GC.enable(false)")
    gc.disable()
    yield
    gc.enable()
    pybridge.seval("GC.enable(true)")
