"""Making a running Python fit for PyBridge, with nothing installed in it."""

import importlib.util
import os
import sys

# An installed wheel has no such folder, since there the Python half lies around the Julia package.
_BUNDLED = os.path.join(os.path.dirname(os.path.dirname(__file__)), "pysrc")


def adopt() -> str:
    """Returns its executable."""
    # Last on the path, so that a pybridge-jl that the user has installed wins.
    if "pybridge" not in sys.modules and _BUNDLED not in sys.path and os.path.isdir(_BUNDLED):
        sys.path.append(_BUNDLED)
    # Julia precompiles in child processes, where a package's `__init__` may need this Python.
    if sys.executable:
        os.environ.setdefault("PYBRIDGE_PYTHON", sys.executable)
    return sys.executable or ""


def lacking() -> tuple[str, ...]:
    """The packages that the Python half needs, and that this Python does not have."""
    needed = ("cloudpickle", "numpy", "psutil", "rich")
    return tuple(name for name in needed if importlib.util.find_spec(name) is None)
