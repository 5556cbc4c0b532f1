"""`pybridge setup`: finding or installing Julia."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock

from pybridge._errors import SetupError
from pybridge._hosts import juliacall_host
from pybridge._hosts.locate import SUPPORTED, Julia, find_julia, home, inspect_julia, record_file

# The range in Project.toml, outside which `pybridge add` would be refused by Pkg.
_FOR_JULIAPKG, _FOR_CONDA = "1.10.4 - 1.12", ">=1.10.4,<1.13"

_BY_HAND = (
    f"Install Julia {SUPPORTED} yourself (https://julialang.org/install), put it on PATH "
    "or in PYBRIDGE_JULIA, and run `pybridge setup` again."
)


def _say(message: str) -> None:
    print(f"pybridge setup: {message}", flush=True)


def setup(*, juliacall: bool) -> None:
    if juliacall and not juliacall_host.is_installed():
        raise SetupError(
            f"juliacall is not installed. Run `{sys.executable} -m pip install juliacall` first."
        )
    try:
        home().mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(home() / "setup.lock"):
            julia = _existing_julia() or _install_julia()
            _say(f"using Julia {julia.version} at {julia.executable}")
            _check_round_trip("direct", julia)
            draft = record_file().with_suffix(".new")
            draft.write_bytes(os.fsencode(julia.executable))
            draft.replace(record_file())
    except OSError as error:
        raise SetupError(
            f"cannot write to {home()}: {error}. Set PYBRIDGE_HOME to a folder that you can write."
        ) from None
    if juliacall:
        _prepare_juliacall(julia)
    _say("ready")


def _existing_julia() -> Julia | None:
    try:
        return find_julia()
    except SetupError:
        if os.environ.get("PYBRIDGE_JULIA"):
            raise  # an explicit choice is not ours to replace
    for command in ("julia", home() / "conda/bin/julia", home() / "juliapkg/bin/julia"):
        try:
            return inspect_julia(command, "")
        except SetupError as error:
            if shutil.which(command):
                _say(f"skipping a Julia: {error}".strip())
    return None


def _install_julia() -> Julia:
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda is not None:
        try:
            return _install_with_conda(conda)
        except SetupError as error:
            _say(str(error).strip())
    return _install_with_juliapkg()


def _install_with_conda(conda: str) -> Julia:
    prefix = home() / "conda"
    _say(f"installing Julia from conda-forge into {prefix}; this takes a few minutes")
    shutil.rmtree(prefix, ignore_errors=True)  # what an interrupted attempt left
    channel = ["--override-channels", "--channel", "conda-forge"]
    command = [conda, "create", "--yes", "--prefix", str(prefix), *channel, f"julia{_FOR_CONDA}"]
    if subprocess.run(command, stdin=subprocess.DEVNULL, check=False).returncode != 0:
        raise SetupError(f"{Path(conda).name} could not install Julia.")
    return inspect_julia(prefix / "bin/julia", "")


def _install_with_juliapkg() -> Julia:
    from juliapkg.compat import Compat
    from juliapkg.find_julia import find_julia as find_or_download

    prefix = home() / "juliapkg"
    _say(f"downloading Julia with juliapkg into {prefix}")
    try:
        executable, _ = find_or_download(Compat.parse(_FOR_JULIAPKG), str(prefix), install=True)
    except Exception as error:  # juliapkg raises nothing narrower
        raise SetupError(f"juliapkg could not download Julia: {error}\n{_BY_HAND}") from None
    return inspect_julia(executable, _BY_HAND)


def _prepare_juliacall(julia: Julia) -> None:
    _say("preparing juliacall's environment, which needs Julia's package registry")
    # juliapkg takes the Julia on PATH if that one suits this Python's OpenSSL.
    path = f"{julia.executable.parent}{os.pathsep}{os.environ.get('PATH', '')}"
    if juliacall_host.ready_executable() is None:
        _python("import juliapkg; juliapkg.resolve()", PATH=path)
    if juliacall_host.ready_executable() is None:
        raise SetupError(
            "juliacall's environment could not be prepared. Run this again where Julia's "
            "package registry can be reached. Until then pybridge works without juliacall."
        )
    _check_round_trip("juliacall", julia)


def _check_round_trip(host: str, julia: Julia) -> None:
    way = " (juliacall host)" if host == "juliacall" else ""
    _say(f"precompiling PyBridge, and sending a tensor to Julia and back{way}")
    if not try_round_trip({"PYBRIDGE_HOST": host, "PYBRIDGE_JULIA": str(julia.executable)}):
        raise SetupError(
            f"the round trip through the {host} host failed; the reason is above. Mend that, or "
            "choose another Julia with PYBRIDGE_JULIA, and run `pybridge setup` again."
        )


def try_round_trip(environment: dict[str, str]) -> bool:
    return _python("from pybridge._setup.install import round_trip; round_trip()", **environment)


def _python(code: str, **environment: str) -> bool:
    """Run `code` in a child process, where a crash ends only the child."""
    command = [sys.executable, "-P", "-c", code]
    return subprocess.run(command, env=os.environ | environment, check=False).returncode == 0


def round_trip() -> None:
    import torch

    from pybridge._calls import seval

    tensor = torch.arange(6.0).reshape(2, 3)
    try:
        copied = seval("copy")(tensor)
    except SetupError as error:
        sys.exit(str(error))
    if not torch.equal(copied, tensor):
        sys.exit(f"sent {tensor} to Julia and got {copied} back")
