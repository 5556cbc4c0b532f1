"""Making `import juliacall` safe, whether or not pybridge has started Julia by then."""

import os
import sys
from typing import Any


class _Guard:
    """Finds nothing. It only runs before juliacall is found."""

    def __init__(self) -> None:
        self._busy = False

    def find_spec(self, name: str, *_search: Any) -> None:
        # PythonCall sets this variable when it imports juliacall into a Julia that is running.
        if name != "juliacall" or self._busy or os.environ.get("PYTHON_JULIACALL_INIT") == "no":
            return
        from pybridge._hosts import juliacall_host

        self._busy = True
        try:
            if _is_an_import():
                juliacall_host.before_import()
        finally:
            self._busy = False


def _is_an_import() -> bool:
    """As against `importlib.util.find_spec`, which only asks, and must get its usual answer."""
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_code.co_name == "_find_spec":
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "_find_and_load_unlocked"


def install() -> None:
    sys.meta_path.insert(0, _Guard())
