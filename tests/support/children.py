"""Running Python and Julia in child processes, under each host, with a time limit."""

import atexit
import contextlib
import functools
import json
import os
import random
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from pybridge import SetupError
from pybridge._hosts.locate import find_julia

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"
PYTHON_HOSTS = ("direct", "juliacall")
JULIA_HOSTS = ("direct", "pythoncall")
# Most of a short Julia run is compilation. Not for tests of speed, allocation or GC roots.
UNOPTIMISED = "-O0"


def slow(*values, **options):
    """A set of parameters that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def need_saved_tensors():
    if not hasattr(torch._C._autograd.SavedTensor, "data"):
        pytest.skip("this torch does not show what a graph has saved")


def need_monai():
    if not hasattr(torch.jit, "interface"):
        pytest.skip("MONAI 1.6 imports torch.jit.interface, which this torch lacks")
    return pytest.importorskip("monai")


def slow_after_first(values):
    return [values[0], *map(slow, values[1:])]


def _environment(env):
    return {k: str(v) for k, v in (os.environ | (env or {})).items() if v is not None}


def _checked(done, status):
    assert status is None or done.returncode == status, done.stdout[-6000:] + done.stderr[-6000:]
    return done


def run(command, *, env=None, status=0, timeout=600, cwd=None):
    """Run to the end and check the exit status. A None in `env` unsets that variable."""
    done = subprocess.run(
        list(map(str, command)),
        env=_environment(env),
        cwd=cwd,
        timeout=timeout,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    return _checked(done, status)


@functools.cache
def has_julia_package(name):
    code = "print(Base.find_package(ARGS[1]) !== nothing)"
    try:
        return run(julia_command("--compile=min", "-e", code, name)).stdout == "true"
    except SetupError:  # a GPU machine may have no Julia
        return False


def need_julia_package(name):
    if not has_julia_package(name):
        pytest.skip(f"{name} is not in the active Julia project (set JULIA_PROJECT)")


def python_host(host):
    """The environment in which Python starts Julia through `host`."""
    if host == "direct":
        return {"PYBRIDGE_HOST": "direct"}
    need_julia_package("PythonCall")
    if "JULIA_PROJECT" not in os.environ:
        pytest.skip("juliacall needs JULIA_PROJECT to name a project with PythonCall")
    return {
        "PYBRIDGE_HOST": "juliacall",
        "PYTHON_JULIACALL_EXE": find_julia().executable,
        "PYTHON_JULIACALL_PROJECT": os.environ["JULIA_PROJECT"],
    }


def run_python(code, *args, host="direct", env=None, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *args]
    return run(command, env=python_host(host) | (env or {}), **options)


_warm_pythons = {}


@atexit.register
def _stop_warm_pythons():
    while _warm_pythons:
        server = _warm_pythons.popitem()[1]
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(server.pid).children(recursive=True):
                child.kill()
        server.kill()
        server.communicate()


def run_warm(code, *args, host="direct", env=None, status=0, timeout=600):
    """As `run_python`, but in a fork of a Python that has imported torch and nothing of ours.

    That saves the import. Call it on the main thread only.
    """
    if sys.platform != "linux":  # elsewhere, the system's own libraries do not survive a fork
        return run_python(code, *args, host=host, env=env, status=status, timeout=timeout)
    merged = _environment(python_host(host) | (env or {}))
    read_at_start = ("MALLOC_", "LD_", "OMP_", "PYTHONPATH")
    key = frozenset(item for item in merged.items() if item[0].startswith(read_at_start))
    if key not in _warm_pythons:
        start = "exec(__import__('runpy').run_path(__import__('sys').argv[1])['code'])"
        command = [sys.executable, "-c", start, ROOT / "tests/support/warm.py"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        _warm_pythons[key] = subprocess.Popen(command, env=merged, text=True, **pipes)
    server = _warm_pythons[key]
    with tempfile.NamedTemporaryFile() as out, tempfile.NamedTemporaryFile() as err:
        job = {"code": textwrap.dedent(code), "args": list(map(str, args)), "env": merged}
        job["streams"] = [os.devnull, out.name, err.name]
        try:
            print(json.dumps(job), file=server.stdin, flush=True)
            if not select.select([server.stdout], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(code, timeout)
            returncode = int(server.stdout.readline())
        except BaseException:  # or the next job would get this one's answer
            _stop_warm_pythons()
            raise
        printed = (file.read().decode(errors="replace") for file in (out, err))
        return _checked(subprocess.CompletedProcess(code, returncode, *printed), status)


def julia_environment(host="direct"):
    """The environment in which Julia finds PyBridge and this Python."""
    path = [ROOT / "julia", "@stdlib"]
    if host != "direct":
        need_julia_package({"pythoncall": "PythonCall", "pycall": "PyCall"}[host])
        path = ["@", "@v#.#", *path]
    return {
        "JULIA_LOAD_PATH": os.pathsep.join(map(str, path)),
        "PYBRIDGE_PYTHON": sys.executable,
        "JULIA_PYTHONCALL_EXE": sys.executable,
        "JULIA_CONDAPKG_BACKEND": "Null",
        "JULIA_PKG_OFFLINE": "true",
    }


def project_with(*packages):
    """The environment in which Julia also finds the active project, which must have `packages`."""
    for name in packages:
        need_julia_package(name)
    path = ["@", "@v#.#", julia_environment()["JULIA_LOAD_PATH"]]
    return {"JULIA_LOAD_PATH": os.pathsep.join(path)}


def julia_command(*arguments):
    return [find_julia().executable, "--startup-file=no", *arguments]


def run_julia(*arguments, host="direct", env=None, **options):
    return run(julia_command(*arguments), env=julia_environment(host) | (env or {}), **options)


def run_julia_tests(script, *arguments, flags=(), **options):
    done = run_julia(*flags, ROOT / "julia/test" / script, *arguments, timeout=1200, **options)
    assert "Test Summary" in done.stdout
    assert "error in running finalizer" not in done.stderr


def final_loss(done):
    """What an example printed last."""
    return float(done.stdout.split("final loss:")[1])


def in_parallel(f, items, workers=2):
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(f, items))


def interrupt_when_ready(command, env, *, times, again_after=None):
    """Send Ctrl-C soon after each line "ready". The child must ask `times` times, and exit well.

    The line `again_after` says that a press was dropped, and gets another.
    """
    child = subprocess.Popen(
        list(map(str, command)),
        env={name: str(value) for name, value in (os.environ | env).items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    watchdog = threading.Timer(300, child.kill)
    watchdog.start()
    delays, sent, output = random.Random(0), 0, []
    try:
        for line in child.stdout:
            output.append(line)
            if line.rstrip() in ("ready", again_after):
                # Julia takes presses that come faster than this as an order to force its way out.
                time.sleep(delays.uniform(0.5, 0.7))
                child.send_signal(signal.SIGINT)
                sent += line == "ready\n"
        assert (child.wait(), sent) == (0, times), "".join(output)[-6000:]
    finally:
        watchdog.cancel()
        child.kill()


def own_depot(folder):
    """The environment in which Julia writes its caches to `folder`, and still reads the others."""
    others = os.environ.get("JULIA_DEPOT_PATH") or f"{Path.home() / '.julia'}{os.pathsep}"
    return {"JULIA_DEPOT_PATH": f"{folder}{os.pathsep}{others}"}


def copy_julia_package(target):
    """A copy with no precompile statements, which take longer to run than a test gains by them."""
    shutil.copytree(ROOT / "julia", target)
    (target / "src/precompile.jl").write_text("")
    return target


def empty_registry(depot):
    """Give `depot` a registry, so that Pkg has no reason to fetch one."""
    registry = depot / "registries/Empty"
    registry.mkdir(parents=True)
    (registry / "Registry.toml").write_text(
        'name = "Empty"\nuuid = "0b0e6f2c-8d51-4a37-b6c4-5f1d2a9e7c43"\n[packages]\n'
    )
    return depot
