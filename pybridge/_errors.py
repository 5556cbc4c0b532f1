"""The exceptions that pybridge defines."""

from typing import Any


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
        return f"{head}\nJulia stack:\n{self.stack}" if self.stack else head

    def __reduce__(self) -> tuple[Any, ...]:
        return JuliaError, self.args
