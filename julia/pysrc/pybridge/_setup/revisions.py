"""Changing a Julia project whole or not at all, though it is two files.

Pkg works on a copy in a folder beside the project. One rename then puts in a Project.toml whose
`manifest` entry names the copy's manifest. That entry goes again once the manifest is in place.
"""

import contextlib
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from pybridge._errors import SetupError

_POINTER = re.compile(rb'^manifest *= *"(.*)"\s*\n', re.MULTILINE)


def _text_of(project: Path) -> bytes:
    file = project / "Project.toml"
    return file.read_bytes() if file.exists() else b""


def manifest_of(project: Path) -> Path:
    pointer = _POINTER.search(_text_of(project))
    return Path(os.path.normpath(project / os.fsdecode(pointer[1] if pointer else "Manifest.toml")))


@contextlib.contextmanager
def revised(project: Path) -> Iterator[Path]:
    """A copy of `project`, which takes its place if the block ends well."""
    try:
        with _locked(project.parent):
            try:
                draft = _copy(project)
                yield draft
                _adopt(project, draft)
            finally:
                for folder in set(project.parent.glob("revision-*")) - {
                    manifest_of(project).parent
                }:
                    shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise SetupError(
            f"cannot change {project}: {error}. Use a virtual environment that you can write to, "
            "or a Julia project of your own, named by JULIA_PROJECT."
        ) from None


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / "lock")
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        print("Waiting for another `pybridge add` or `remove`.", file=sys.stderr, flush=True)
        held = lock.acquire()
    with held:
        yield


def _copy(project: Path) -> Path:
    # A new name each time, since the Julia of a command that was killed may still be writing.
    draft = project.with_name(f"revision-{uuid.uuid4().hex[:12]}")
    draft.mkdir()
    (draft / "Project.toml").write_bytes(_POINTER.sub(b"", _text_of(project)))
    for name, file in {
        "Manifest.toml": manifest_of(project),
        "LocalPreferences.toml": project / "LocalPreferences.toml",
    }.items():
        if file.exists():
            shutil.copyfile(file, draft / name)
    return draft


def _adopt(project: Path, draft: Path) -> None:
    def put(name: str, text: bytes) -> None:
        (draft / "next").write_bytes(text)
        (draft / "next").replace(project / name)

    project.mkdir(exist_ok=True)
    put("Project.toml", f'manifest = "../{draft.name}/Manifest.toml"\n'.encode() + _text_of(draft))
    # The preferences too, since a package's build may set some.
    for name in ("Manifest.toml", "LocalPreferences.toml", "Project.toml"):
        if (draft / name).exists():
            put(name, (draft / name).read_bytes())
