"""Finding the Python half for a Julia, which runs this file by its path before it can import."""

import importlib.util
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def find_package(path: str) -> None:
    """`path` is this file's. A pybridge-jl that the user has installed wins over the one here."""
    package = Path(path).parent.parent
    found = None if "pybridge" in sys.modules else importlib.util.find_spec("pybridge")
    is_missing = "pybridge" not in sys.modules and (found is None or found.origin is None)
    if is_missing and package.parent.name == "pysrc":
        sys.path.append(str(package.parent))
    elif is_missing:  # It is in another Python's site-packages, the rest of which must stay out.
        spec: Any = importlib.util.spec_from_file_location("pybridge", package / "__init__.py")
        sys.modules["pybridge"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["pybridge"])
    # Julia precompiles in child processes, where a package's `__init__` may need this Python.
    if sys.executable:
        os.environ.setdefault("PYBRIDGE_PYTHON", sys.executable)


def adopt(path: str, version: str, folder: str, *names: str) -> Callable[[str], Any] | str:
    """The contract's `resolve`, or why the Julia half in `folder` cannot use this Python's."""
    find_package(path)
    try:
        contract: Any = importlib.import_module("pybridge._contract")
    except ImportError as error:
        pip = shlex.join([sys.executable, "-m", "pip", "install", "/path/to/a/pybridge/clone"])
        return (
            f"this needs the Python half of pybridge ({error}). Install it with `{pip}`. Its "
            "distribution is pybridge-jl; the package called pybridge on PyPI is unrelated, and "
            "must be uninstalled."
        )
    package, odd = sys.modules["pybridge"], contract.differences(*names)
    if package.__version__ == version and not odd:
        return contract.resolve  # type: ignore[no-any-return]
    return (
        f"the halves differ: PyBridge {version} at {folder} and pybridge {package.__version__} at "
        f"{package.__file__}{odd}. Install both from one release, for example by `Pkg.develop` of "
        "the folder that `pybridge julia-path` prints."
    )
