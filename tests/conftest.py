import gc

import pytest
import torch

import pybridge

pytest.register_assert_rewrite("children")
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")
    parser.addoption("--full-soak", action="store_true", help="run all of the soak, not 1%%")
    parser.addoption("--need-gpu", action="store_true", help="stop if torch has no CUDA device")


def pytest_configure(config):
    if config.getoption("--need-gpu") and not torch.cuda.is_available():
        raise pytest.UsageError(f"torch {torch.__version__} sees no CUDA device.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", report.longrepr[2].removeprefix("Skipped: ")
    return report


@pytest.fixture
def no_collector():
    """Neither collector can run."""
    pybridge.seval("GC.enable(false)")
    gc.disable()
    yield
    gc.enable()
    pybridge.seval("GC.enable(true)")
