"""A real non-CPU torch device, `DEVICE`, for a machine that has none. The first import needs g++.

Importing this makes it torch's one accelerator for the rest of the process. So its tests run apart
from the others, under `pytest --simulated`, whose children get it from the folder `autoload`.

There are two, "sim:0" and "sim:1", and autograd gives each a thread, as it does a GPU.
- The host faults on a device address. Tensors on different devices do not mix. New memory is NaN.
- A non-blocking copy into pinned memory lands only when the host waits for it.
- `counting()` counts kernels, copies and waits, and as `races` both a use of memory that
  clashes with another stream's with no wait between, and a write to pinned memory that a copy is
  still reading. Freed memory stays in use for the streams that `record_stream` has named.
- `room_for` makes allocation raise torch.OutOfMemoryError. Pinned blocks are powers of two.
Kernels are the CPU's, so times mean nothing. Inductor writes no code for it.
"""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import types
from pathlib import Path

import filelock
import platformdirs
import torch

NAME, DEVICES = "sim", 2
_NO_LIMIT = 2**34

# In the order of `Counts` in simulated_device.cpp.
_COUNTS = "kernels h2d d2h h2d_bytes d2h_bytes blocking_copies items syncs races".split()  # noqa: SIM905


def _built():
    source, home = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    library = platformdirs.user_cache_path("pybridge-jl", ensure_exists=True) / f"sim-{key}.so"
    with filelock.FileLock(f"{library}.lock"):
        if not library.exists():
            partial = f"{library}.partial"
            flags = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{home}/include", f"-L{home}/lib"]
            command = ["g++", *flags, source, "-lc10", "-ltorch_cpu", "-o", partial]
            subprocess.run(command, check=True)
            os.replace(partial, library)
    return ctypes.CDLL(str(library))


class _Pool(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("allocated", "reserved", "peak", "limit")]


_library = _built()
_library.sim_counts.restype = _library.sim_pools.restype = ctypes.c_void_p
_counts = (ctypes.c_int64 * len(_COUNTS)).from_address(_library.sim_counts())
*pools, pinned = (_Pool * (DEVICES + 1)).from_address(_library.sim_pools())


@contextlib.contextmanager
def counting():
    """Gives a namespace with the counts, once the block ends. `waits` is all that stop the host."""
    seen, before = types.SimpleNamespace(), list(_counts)
    yield seen
    vars(seen).update(
        {name: new - old for name, new, old in zip(_COUNTS, _counts, before, strict=True)}
    )
    seen.waits = seen.blocking_copies + seen.items + seen.syncs


@contextlib.contextmanager
def room_for(nbytes):
    """In the block, the first device can give only `nbytes` more than it has given."""
    torch.accelerator.empty_cache()
    pools[0].limit = pools[0].allocated + nbytes
    try:
        yield
    finally:
        pools[0].limit = _NO_LIMIT


def on_import_of_torch():
    """What torch calls in a child. Importing this module has already done the work."""


def _index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return torch.accelerator.current_device_index() if index is None else index


def _rng_state(device, state, sets):
    _library.sim_rng_state(_index(device), ctypes.c_void_p(state.data_ptr()), sets)
    return state


def _seed(seed):
    for index in range(DEVICES):
        _library.sim_seed(index, ctypes.c_uint64(seed))


_module = types.ModuleType(f"torch.{NAME}")
vars(_module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    _is_in_bad_fork=lambda: False,
    device_count=lambda: DEVICES,
    current_device=_index,
    set_device=lambda device: torch.accelerator.set_device_index(_index(device)),
    device=lambda device: torch.accelerator.device_index(_index(device)),
    synchronize=torch.accelerator.synchronize,
    Stream=torch.Stream,
    Event=torch.Event,
    current_stream=torch.accelerator.current_stream,
    stream=lambda stream: stream or contextlib.nullcontext(),
    manual_seed_all=_seed,
    get_rng_state=lambda device=None: _rng_state(device, torch.get_rng_state(), False),
    set_rng_state=lambda state, device=None: _rng_state(device, state, True),
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    empty_cache=torch.accelerator.empty_cache,
    memory_stats=torch.accelerator.memory_stats,
    memory_allocated=torch.accelerator.memory_allocated,
    memory_reserved=torch.accelerator.memory_reserved,
    max_memory_allocated=torch.accelerator.max_memory_allocated,
    reset_peak_memory_stats=torch.accelerator.reset_peak_memory_stats,
    mem_get_info=lambda device=None: torch.accelerator.get_memory_info(_index(device)),
    host_memory_stats_as_nested_dict=lambda: {"allocated_bytes": {"current": pinned.reserved}},
)
torch.utils.rename_privateuse1_backend(NAME)
torch._register_device_module(NAME, _module)
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
_library.sim_register()
DEVICE = torch.device(NAME, 0)
