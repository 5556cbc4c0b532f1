"""`pybridge add`, `remove` and `status`."""

import os
import re
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pybridge._errors import SetupError
from pybridge._hosts.locate import Julia, package_folder
from pybridge._hosts.project import project_folder
from pybridge._hosts.start import chosen_julia
from pybridge._setup.revisions import manifest_of, revised

_NAME = re.compile(
    r"(?P<name>[^\W\d]\w*)(\.jl)?(@v?(?P<version>\d+(\.\d+){0,2}([-+][\w.+-]+)?)|#(?P<rev>.+))?"
)
_URL = re.compile(r"\w[\w+.-]*://|\w[\w.-]*@[\w.-]+:")


class _Request(NamedTuple):
    """The arguments of `packages.jl` for one package."""

    action: str
    name: str = ""
    version: str = ""
    url: str = ""
    rev: str = ""
    path: str = ""
    subdir: str = ""


def add(packages: Sequence[str], subdir: str) -> None:
    requests = [_parse(text, subdir) for text in packages]
    if subdir and not any(request.url or request.path for request in requests):
        raise SetupError("--subdir goes with a git URL or a folder, and none was given.")
    _change(requests)


def _parse(text: str, subdir: str) -> _Request:
    if named := _NAME.fullmatch(text):
        if named["name"] == "PyBridge":
            raise SetupError("PyBridge comes with pybridge, and needs no adding. Leave it out.")
        return _Request("add", **named.groupdict(default=""))
    source, _, rev = text.partition("#")
    if _URL.match(text):
        return _Request("add", url=source, rev=rev, subdir=subdir)
    folder, repository = (Path(os.path.abspath(os.path.expanduser(s))) for s in (text, source))
    if text and any(folder.joinpath(subdir).glob("*Project.toml")):
        return _Request("develop", path=str(folder / subdir))
    if source and any(os.path.exists(repository / mark) for mark in (".git", "HEAD")):
        return _Request("add", url=repository.as_uri(), rev=rev, subdir=subdir)
    raise SetupError(
        f"{text!r} is not a package. Give Name, Name@1.2.3, a git URL, or the path of a folder "
        "that has a Project.toml, such as ./Name."
    )


def remove(packages: Sequence[str]) -> None:
    names, present = dict.fromkeys(name.removesuffix(".jl") for name in packages), installed()
    if absent := [name for name in names if name not in present]:
        raise SetupError(
            f"{', '.join(absent)} cannot be removed, since the project has "
            f"{'only ' + ', '.join(present) if present else 'no packages'}. Nothing was changed."
        )
    _change([_Request("remove", name) for name in names])


def _change(requests: Sequence[_Request]) -> None:
    julia, script = chosen_julia(), Path(__file__).with_suffix(".jl")
    fields = [field for request in requests for field in request]
    with revised(project_folder()) as draft:
        if not _run(julia, draft, "--", script, package_folder(), *fields):
            raise SetupError("Julia's Pkg failed; its reason is above. The project is as it was.")
    # Pkg's collector spares the packages of those projects only that Pkg has opened.
    _run(julia, project_folder(), "-e", "import Pkg; Pkg.project()")
    status()


def _run(julia: Julia, project: Path, *arguments: str | Path) -> bool:
    # A package that starts Python as it builds or precompiles gets this one, and no new one.
    pythons = dict.fromkeys(("PYBRIDGE_PYTHON", "JULIA_PYTHONCALL_EXE", "PYTHON"), sys.executable)
    alone = {"JULIA_LOAD_PATH": f"@{os.pathsep}@stdlib", "JULIA_PKG_PRECOMPILE_AUTO": "0"}
    command = [julia.executable, "--startup-file=no", f"--project={project}", *arguments]
    environment = pythons | dict(os.environ) | alone
    return subprocess.run(list(map(str, command)), env=environment, check=False).returncode == 0


def status() -> None:
    packages = installed()
    print(f"Julia packages in {project_folder()}:")
    for name, detail in packages.items():
        print(f"  {name} {detail}".rstrip())
    if not packages:
        print("  none; install one with `pybridge add Name`")
    if note := override_note():
        print(note)


def override_note() -> str | None:
    chosen = os.environ.get("JULIA_PROJECT")
    return chosen and f"JULIA_PROJECT is set, so seval uses {chosen} and not pybridge's project."


def installed() -> dict[str, str]:
    """Each package that was asked for, with its version and any source but a registry."""
    names = sorted(_read(project_folder() / "Project.toml").get("deps", ()))
    entries = _read(manifest_of(project_folder())).get("deps", {})
    return {name: _describe(entries.get(name, [{}])[0]) for name in names}


def _describe(entry: dict[str, Any]) -> str:
    repository = "#".join(entry[key] for key in ("repo-url", "repo-rev") if key in entry)
    return f"{entry.get('version', '')} {entry.get('path', repository)}".strip()


def _read(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
    except (OSError, ValueError) as error:
        raise SetupError(
            f"cannot read {file}: {error}. Mend it, or delete it and add the packages again."
        ) from None
