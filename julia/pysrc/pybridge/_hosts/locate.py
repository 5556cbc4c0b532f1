"""Where Julia and the Julia half are."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from pybridge._errors import SetupError

# As in `julia/src/abi/private.jl`: PyBridge uses parts of Julia that any release may change.
OLDEST, NEWEST = (1, 10), (1, 12)
SUPPORTED = " to ".join(".".join(map(str, version)) for version in (OLDEST, NEWEST))

_LIBRARY = {"darwin": "lib/libjulia.dylib", "win32": "bin/libjulia.dll"}.get(
    sys.platform, "lib/libjulia.so"
)


@dataclass(frozen=True)
class Julia:
    executable: Path
    version: str
    library: Path


def package_folder() -> Path:
    """The folder of the Julia package: inside an installed wheel, or else around this package."""
    here = Path(__file__).resolve().parent.parent
    return here / "julia" if (here / "julia").is_dir() else here.parent.parent


def home() -> Path:
    """Where `pybridge setup` installs Julia and notes which one it chose."""
    chosen = os.environ.get("PYBRIDGE_HOME")
    if chosen:
        return Path(chosen).absolute()
    import platformdirs  # here, since a machine that has never run set-up need not have it

    return platformdirs.user_data_path("pybridge-jl")


def record_file() -> Path:
    """Holds the path of an executable and nothing else, in every release."""
    return home() / "julia-executable"


def _recorded() -> str | None:
    try:
        path = os.fsdecode(record_file().read_bytes()).strip()
    except (OSError, ImportError):
        return None
    return path if os.path.isfile(path) else None


def find_julia() -> Julia:
    """The Julia that PYBRIDGE_JULIA names, else the one `pybridge setup` chose, else PATH's."""
    chosen = os.environ.get("PYBRIDGE_JULIA")
    if chosen:
        return inspect_julia(
            chosen,
            f"Point PYBRIDGE_JULIA at the executable of Julia {SUPPORTED}, or unset it.",
        )
    cure = f"Run `pybridge setup` to install Julia {SUPPORTED}, or set PYBRIDGE_JULIA."
    command = _recorded() or shutil.which("julia")
    if command is None:
        raise SetupError(f"found no Julia. {cure}")
    return inspect_julia(command, cure)


def inspect_julia(command: str | Path, cure: str) -> Julia:
    found = shutil.which(command)
    if found is None:
        raise SetupError(f"found no Julia executable at {command}. {cure}")
    match = re.match(r"julia version ((\d+)\.(\d+)\S*)", _output([found, "--version"], cure))
    if match is None:
        raise SetupError(f"{found} is not Julia. {cure}")
    version = match[1]
    if not OLDEST <= (release := (int(match[2]), int(match[3]))) <= NEWEST:
        fault = "too old" if release < OLDEST else "newer than pybridge supports"
        raise SetupError(f"{found} is Julia {version}, which is {fault}. {cure}")
    executable = Path(found).resolve()
    library = executable.parent.parent / _LIBRARY
    if not library.is_file():  # a launcher, such as juliaup's, or a distribution's own layout
        script = Path(__file__).with_name("where.jl")
        answer = _output([found, "--startup-file=no", "--compile=min", str(script)], cure)
        executable, library = map(Path, answer.split("\0"))
    return Julia(executable, version, library)


def _output(command: list[str], cure: str) -> str:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except OSError as error:
        raise SetupError(f"{command[0]} does not run: {error}. {cure}") from None
    if done.returncode != 0:
        reason = done.stderr.decode(errors="replace").strip()
        raise SetupError(f"{command[0]} failed with status {done.returncode}. {reason}\n{cure}")
    return os.fsdecode(done.stdout)
