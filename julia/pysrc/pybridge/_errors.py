"""The exceptions that pybridge defines."""

import os
import re
import sys
from typing import Any

_MISSING_PACKAGE = re.compile(
    r"Package (\w+) (?:not found in current path|\S+ is required but does not seem to be installed)"
)


class SetupError(RuntimeError):
    """Julia, or the Julia half of the bridge, is missing or does not fit."""

    __module__ = "pybridge"


class JuliaError(Exception):
    """An exception thrown in Julia.

    Attributes:
        type: The name of its Julia type, such as ``"DomainError"``.
        message: What Julia's ``showerror`` prints for it.
        stack: Julia's frames, innermost first.
        exception: The Julia value itself, or None after pickling.
    """

    __module__ = "pybridge"

    def __init__(self, type: str, message: str, stack: str, exception: Any = None) -> None:
        super().__init__(type, message, stack)
        self.type = type
        self.message = message
        self.stack = stack
        self.exception = exception

    def __str__(self) -> str:
        named = self.message.startswith(self.type)
        head = self.message if named else f"{self.type}: {self.message}"
        # A Python with no command line is inside a Julia, which has its own project.
        if sys.orig_argv and (missing := _MISSING_PACKAGE.search(self.message)):
            head = f"{head.rstrip()}\n{_how_to_add(missing[1])}"
        return f"{head}\nJulia stack:\n{self.stack}" if self.stack else head

    def __reduce__(self) -> tuple[Any, ...]:
        return JuliaError, self.args


def _how_to_add(package: str) -> str:
    if project := os.environ.get("JULIA_PROJECT"):
        return (
            f"JULIA_PROJECT is {project}. Add {package} to that project with Julia's Pkg, or unset "
            f"JULIA_PROJECT and run `pybridge add {package}`."
        )
    return f"To install it for this Python environment, run `pybridge add {package}` in a shell."
