"""Memory that malloc does not count: shared, pinned, and a device's."""

import sys

import pytest
import torch
from children import run_python, run_warm

import pybridge
from pybridge._governor import readings
from pybridge._governor.limits import device_limit

MIB = 2**20

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts shared pages")


@linux_only
def test_a_budget_bounds_dropped_batches_from_a_loaders_worker():
    code = """
    import torch, pybridge
    from torch.multiprocessing.reductions import StorageWeakRef
    images = [torch.ones(2**20)] * 60
    loader = torch.utils.data.DataLoader(images, num_workers=1, multiprocessing_context="fork")
    batches = iter(loader)  # forks before Julia starts
    look = pybridge.seval("x -> sum(keep(x))")
    look(torch.ones(1, 4))
    pybridge.govern(budget="32MiB")
    watches, most = [], 0
    for batch in batches:
        assert batch.is_shared() and look(batch) == 2**20
        watches.append(StorageWeakRef(batch.untyped_storage()))
        most = max(most, sum(not watch.expired() for watch in watches))
    print(most)
    """
    assert int(run_warm(code).stdout) < 20


SHARED_GARBAGE = """
import gc, torch, pybridge
from pybridge._governor import readings
gc.disable()

def litter():
    cycle = [torch.ones(6 * 2**20).share_memory_()]  # 24 MiB
    cycle.append(cycle)
"""


@linux_only
@pytest.mark.no_julia
def test_reclaim_counts_shared_memory_as_freed():
    code = "pybridge.reclaim(); litter(); print(pybridge.reclaim().stages['python'])"
    assert int(run_warm(SHARED_GARBAGE + code).stdout) == pytest.approx(24 * MIB, rel=0.1)


@linux_only
@pytest.mark.no_julia
@pytest.mark.parametrize(("room", "collects"), [(8 * MIB, True), (2**40, False)])
def test_little_room_for_shared_memory_is_pressure(room, collects):
    code = f"""
readings.shared_room = lambda: {room}
held = torch.ones(1).share_memory_()
assert not pybridge.maybe_reclaim()
litter()
print(pybridge.maybe_reclaim())
"""
    assert run_warm(SHARED_GARBAGE + code).stdout == f"{collects}\n"


@pytest.mark.no_julia
@pytest.mark.parametrize(
    ("free", "fraction", "expected"),
    [(70, 1.0, (80, 100)), (70, 0.25, (25, 25)), (5, 0.25, (15, 25))],
)
def test_a_devices_limit_is_the_lower_of_its_room_and_its_fraction(free, fraction, expected):
    assert device_limit(reserved=10, free=free, total=100, fraction=fraction) == expected


@pytest.mark.gpu
def test_a_memory_fraction_lowers_the_limit():
    held = torch.ones(1, device="cuda")
    torch.cuda.set_per_process_memory_fraction(0.125)
    try:
        reading = readings.Gauges().read()[f"device {held.device.index}"]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert reading.limit <= reading.capacity
    assert reading.capacity == pytest.approx(torch.cuda.mem_get_info()[1] / 8, rel=0.01)


@pytest.mark.gpu
def test_pinned_memory_is_read_and_reclaim_empties_its_cache():
    if not hasattr(torch.cuda, "host_memory_stats"):
        pytest.skip("this torch does not count pinned memory")
    torch.cuda.init()
    pybridge.reclaim()
    before = readings.pinned_bytes()
    block = torch.empty(64 * MIB, dtype=torch.uint8, pin_memory=True)
    assert readings.Gauges().read()["host (pinned)"].used == before + 64 * MIB
    del block
    pybridge.reclaim()
    assert readings.pinned_bytes() == before


@pytest.mark.no_julia
@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an MPS device")
@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch cannot say if MPS has started")
def test_mps_is_read_once_it_has_started():
    code = """
    import torch, pybridge
    from pybridge._governor.readings import Gauges
    pybridge.reclaim()
    assert "device 0" not in Gauges().read()
    held = torch.ones(2**24, device="mps")
    reading = Gauges().read()["device 0"]
    assert reading.used >= held.nbytes and reading.capacity == torch.mps.recommended_max_memory()
    assert pybridge.report().devices[1].device == str(held.device)
    """
    run_python(code)
