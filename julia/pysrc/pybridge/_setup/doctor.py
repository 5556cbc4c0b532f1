"""`pybridge doctor`: what would be used, and whether it works."""

import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterable

from pybridge import __version__
from pybridge._errors import SetupError
from pybridge._governor.budget import format_bytes
from pybridge._governor.limits import host_limit
from pybridge._governor.pressure import checks_automatically, govern
from pybridge._hosts import libjulia
from pybridge._hosts.locate import package_folder
from pybridge._hosts.probe import library_candidates
from pybridge._hosts.project import project_folder
from pybridge._hosts.start import choose_host, chosen_julia
from pybridge._setup.install import try_round_trip
from pybridge._setup.packages import installed, override_note

# The loader knows a library by this much of its file's name.
_CUDA_LIBRARY = re.compile(
    r"lib(cu(blas|dart|dnn|fft|pti|rand|solver|sparse)|nv(JitLink|rtc))\w*\.so\.\d+"
)
_LIST_LIBRARIES = """
import sys, torch, pybridge
package = sys.argv[1]
if pybridge.seval(f'Base.find_package("{package}") !== nothing'):
    pybridge.seval(f"import {package}; foreach(println, Base.Libc.Libdl.dllist())")
"""


class _Caution(Exception):
    """Something that limits what works, and is no fault."""


def _versions() -> str:
    def version(name: str) -> str:
        try:
            return f"{name} {importlib.metadata.version(name)}"
        except importlib.metadata.PackageNotFoundError:
            return f"no {name}"

    packages = ", ".join(map(version, ("torch", "numpy", "juliacall")))
    return f"pybridge {__version__}, Python {platform.python_version()}, {packages}"


def _host() -> str:
    choice = choose_host()
    return f"{choice.name}, because {choice.reason}"


def _julia_version() -> str:
    julia = chosen_julia()
    return f"{julia.version} at {julia.executable}; PyBridge at {package_folder()}"


def _project() -> str:
    packages = ", ".join(installed()) or "no packages; `pybridge add` installs them"
    finding = f"{project_folder()} has {packages}"
    if note := override_note():
        raise _Caution(f"{note} {finding}")
    return finding


def _libpython() -> str:
    candidates = library_candidates()
    if not candidates:
        raise _Caution(f"{sys.executable} has no shared library, so Julia cannot start it")
    return str(candidates[0])


def _devices() -> str:
    import torch

    capacity, room = host_limit()
    found = [f"host: {format_bytes(room)} free of {format_bytes(capacity)}"]
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        found.append(f"cuda:{index}: {card.name}, {format_bytes(card.total_memory)}")
    return "; ".join(found if found[1:] else [*found, "no CUDA device"])


def _settings() -> str:
    govern(False)  # reads PYBRIDGE_BUDGET
    return f"automatic pressure checks are {'on' if checks_automatically() else 'off'}"


def _clashes() -> str:
    if any(d.name == "pybridge" for d in importlib.metadata.distributions()):
        raise SetupError(
            "the unrelated package `pybridge` is installed. Run `pip uninstall pybridge`."
        )
    clash = libjulia.settle_openssl(chosen_julia(), needed=False)
    if clash is not None:
        raise _Caution(clash)
    return "none found"


def _libraries_beside_torch(package: str) -> list[str]:
    """What a child process has loaded after torch and a Julia `package`; nothing if it lacks it."""
    command = [sys.executable, "-P", "-c", _LIST_LIBRARIES, package]
    done = subprocess.run(command, capture_output=True, errors="replace", check=False)
    if done.returncode != 0:
        raise _Caution(f"{package}.jl does not load beside torch:\n{done.stderr.strip()[-2000:]}")
    return done.stdout.splitlines()


def _loaded_twice(paths: Iterable[str]) -> list[str]:
    """Each CUDA library that has one name and several files, with their folders."""
    folders: dict[str, set[str]] = {}
    for path in paths:
        if name := _CUDA_LIBRARY.match(os.path.basename(path)):
            folders.setdefault(name[0], set()).add(os.path.dirname(os.path.realpath(path)))
    return [f"{name} in {' and '.join(sorted(at))}" for name, at in folders.items() if len(at) > 1]


def _cuda_jl() -> str:
    import torch

    if torch.version.cuda is None or sys.platform != "linux":
        return "not checked, since this is no CUDA build of torch for Linux"
    paths = _libraries_beside_torch("CUDA")
    if twice := _loaded_twice(paths):
        raise _Caution(
            "torch and CUDA.jl each load their own copy of these, and one's libraries may call "
            "the other's. Unless both are of one CUDA release, run "
            f'`CUDA.set_runtime_version!(v"{torch.version.cuda}")` in Julia.\n' + "\n".join(twice)
        )
    return "no library is loaded twice beside torch" if paths else "not in Julia's project"


def _round_trip() -> str:
    if not try_round_trip({}):
        raise SetupError("it failed; the reason is above. `pybridge setup` may mend it.")
    return "a tensor went to Julia and came back"


_CHECKS: dict[str, Callable[[], str]] = {
    "versions": _versions,
    "host": _host,
    "Julia": _julia_version,
    "project": _project,
    "libpython": _libpython,
    "devices": _devices,
    "settings": _settings,
    "clashes": _clashes,
    "CUDA.jl": _cuda_jl,
    "round trip": _round_trip,
}


def doctor() -> bool:
    """Print each finding, and return whether there was no fault."""
    healthy = True
    for name, check in _CHECKS.items():
        try:
            verdict, finding = "ok", check()
        except _Caution as caution:
            verdict, finding = "note", str(caution)
        except Exception as error:  # whatever it is, the remaining checks still help
            verdict, finding, healthy = "FAULT", str(error), False
        print(f"{verdict:<6}{name:<12}{finding}", flush=True)
    return healthy
