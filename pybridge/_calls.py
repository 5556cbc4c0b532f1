"""Running Julia code, and the Python forms of Julia's values."""

import functools
import operator
import os
from pathlib import Path
from typing import Any, NoReturn

from pybridge import _runtime


def seval(code: str) -> Any:
    """Run `code` in Julia's ``Main``, where ``PyBridge`` is in use, and return its value.

    A function comes back callable. A tensor passed to it arrives as a handle that is released
    when the call returns, unless Julia calls ``keep`` on it. A Julia array comes back as a torch
    tensor on the same memory, with the axes reversed.

    Raises:
        JuliaError: The code threw.
    """
    if not isinstance(code, str):
        raise TypeError(
            f"seval takes code as a str, not a {type(code).__name__}. For a file, use include."
        )
    return _runtime.request("seval", code)


def include(path: str | os.PathLike[str]) -> Any:
    """Run a Julia file as `seval` runs a string, and return the value of its last expression."""
    file = Path(path).absolute()
    if not file.is_file():
        raise FileNotFoundError(f"cannot include {file}: there is no such file. Check the path.")
    return _runtime.request("include", str(file))


class JuliaValue:
    """A Julia value with no Python form. It can be called, and passed back to Julia."""

    __slots__ = ("__weakref__", "_give_back", "_token")

    def __init__(self, token: int) -> None:
        self._token = token
        self._give_back = functools.partial(_runtime.give_back_function(), token)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _runtime.enter().call(self._token, args, kwargs)

    def __repr__(self) -> str:
        shown = _runtime.request("repr", self) if _runtime.can_enter() else "value"
        return f"<Julia {shown}>"

    # With no Python frame, in which Ctrl-C would be raised, printed and lost.
    __del__ = property(operator.attrgetter("_give_back"))

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Julia value cannot be pickled or copied from Python. Have Julia return its data "
            "as tensors, numbers and strings, or use Julia's deepcopy or serialize."
        )


class JuliaSymbol(str):
    """A Julia Symbol: a string in Python, and a Symbol again when it goes back."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)  # so that stored files name nothing private
