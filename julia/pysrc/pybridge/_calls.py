"""Running Julia code, and the Python forms of Julia's values."""

import contextlib
import functools
import operator
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from pybridge import _gate, _pickles
from pybridge._errors import JuliaError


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
    return _gate.request("evaluate_code", code)


def include(path: str | os.PathLike[str]) -> Any:
    """Run a Julia file as `seval` runs a string, and return the value of its last expression."""
    file = Path(path).absolute()
    if not file.is_file():
        raise FileNotFoundError(f"cannot include {file}: there is no such file. Check the path.")
    return _gate.request("evaluate_file", str(file))


def nogil(f: Any) -> Any:
    """A callable that runs the Julia function `f` while Python's other threads run.

    Its arguments' memory stays valid until it returns. It may call Python through pybridge or
    PythonCall, which take the GIL back for that call, but not through PyCall.
    """
    if not callable(f):
        raise TypeError(f"nogil takes a Julia function, not a {type(f).__name__}. Use seval.")
    return _gate.request("nogil_for_python", f)


class JuliaValue:
    """A Julia value with no Python form. It can be called, and passed back to Julia.

    ``copy.deepcopy`` uses Julia's ``deepcopy``, but shares a function, as it does in Python.
    ``pickle`` uses Julia's ``serialize``, which stores a named function or a type by its name.
    """

    __slots__ = ("__weakref__", "_give_back", "_token")

    def __init__(self, *, _token: int) -> None:
        """Only Julia makes one."""
        self._token = _token
        self._give_back = functools.partial(_gate.give_back, _token)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _gate.thread.call(self._token, args, kwargs)

    def __repr__(self) -> str:
        shown = _gate.request("describe", self) if _gate.can_enter() else "value"
        return f"<Julia {shown}>"

    # With no Python frame, in which Ctrl-C would be raised, printed and lost.
    __del__ = property(operator.attrgetter("_give_back"))

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        with _as_refusal():
            twin, memo[JuliaValue] = _gate.request("copy_for_python", self, memo.get(JuliaValue))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        with _as_refusal():
            text = _gate.request("serialize_for_python", self)
        return _pickles.julia_value, (text.encode(errors="surrogateescape"),)


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except JuliaError as error:
        raise TypeError(f"this Julia value cannot be pickled or copied: {error}") from error


class JuliaSymbol(str):
    """A Julia Symbol: a string in Python, and a Symbol again when it goes back."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)  # so that stored files name nothing private
