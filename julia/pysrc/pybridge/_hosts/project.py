"""The Julia project that belongs to this Python environment."""

import contextlib
import hashlib
import os
import sys
from pathlib import Path

from pybridge._hosts.locate import home


def project_folder() -> Path:
    """Inside a virtual or conda environment, so that it goes when that does. It may not exist."""
    prefix = Path(sys.prefix).absolute()
    if sys.prefix != sys.base_prefix or (prefix / "conda-meta").is_dir():
        return prefix / "share/pybridge-jl/project"
    digest = hashlib.sha256(os.fsencode(prefix)).hexdigest()[:12]
    return home() / f"python{sys.version_info[0]}.{sys.version_info[1]}-{digest}/project"


def project_to_load() -> str | None:
    """What joins Julia's load path when the halves meet."""
    if not sys.orig_argv:  # Julia came first, with a project of its own
        return None
    if chosen := os.environ.get("JULIA_PROJECT"):
        return chosen if "juliacall" in sys.modules else None  # only juliacall overrides it
    with contextlib.suppress(ImportError):  # with no platformdirs, nothing was ever added
        return str(project_folder())
    return None
