"""The command lines and the environment of the benchmarks' child processes."""

import functools
import os
import subprocess
import sys
from pathlib import Path

from pybridge._hosts.locate import find_julia, package_folder

ROOT = Path(__file__).resolve().parent.parent


def julia(*arguments: object) -> list[str]:
    return [str(find_julia().executable), "--startup-file=no", *map(str, arguments)]


def python(*arguments: object) -> list[str]:
    return [sys.executable, *map(str, arguments)]


def environment(threads: int = 1) -> dict[str, str]:
    """One in which Julia finds PyBridge, the active project and this Python."""
    path = ROOT, ROOT / "examples", *filter(None, [os.environ.get("PYTHONPATH")])
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "JULIA_LOAD_PATH": os.pathsep.join(("@", "@v#.#", str(package_folder()), "@stdlib")),
        "JULIA_PYTHONCALL_EXE": sys.executable,
        "JULIA_CONDAPKG_BACKEND": "Null",
        "PYBRIDGE_PYTHON": sys.executable,
        "PYBRIDGE_HOST": "direct",
        **dict.fromkeys(
            ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "JULIA_NUM_THREADS"), str(threads)
        ),
    }


def steady_heap() -> dict[str, str]:
    """Makes glibc give every large block back when it is freed.

    Under its adaptive threshold, chance decides a run's peak and how many pages a step faults in.
    """
    return {"MALLOC_MMAP_THRESHOLD_": "65536"}


@functools.cache
def missing_packages(*names: str) -> list[str]:
    """Those that are not in the active Julia project."""
    code = "foreach(name -> Base.find_package(name) === nothing && println(name), ARGS)"
    done = subprocess.run(julia("-e", code, *names), capture_output=True, text=True, check=True)
    return done.stdout.split()
