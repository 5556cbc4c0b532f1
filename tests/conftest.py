import gc

import pytest
import torch

import pybridge

pytest.register_assert_rewrite("children")
torch.set_num_threads(1)


@pytest.fixture
def no_collector():
    """Neither collector can run."""
    pybridge.seval("GC.enable(false)")
    gc.disable()
    yield
    gc.enable()
    pybridge.seval("GC.enable(true)")
