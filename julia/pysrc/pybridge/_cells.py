"""`%%julia` and `%julia`."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from pybridge import _gate

_VARIABLE = re.compile(r"([<>]?)([^\W\d]\w*)")
_ENDS_IN_SEMICOLON = re.compile(r'(?:[^#"]|"(?:[^"\\]|\\.)*")*;\s*(?:#.*)?')
_AUTOLOAD = "PYTHON_JULIACALL_AUTOLOAD_IPYTHON_EXTENSION"


def register_julia_magic(shell: Any) -> None:
    """Leaves juliacall's in place. If that is loaded later, it replaces this one."""
    from IPython.core.magic import no_var_expand

    def julia(line: str, cell: str | None = None) -> Any:
        """Run Julia code in Main and give its last value, unless it ends in a semicolon.

        `%%julia <x >y z` first binds x and z in Julia, and afterwards y and z in Python.
        """
        code, words = (line, []) if cell is None else (cell, line.split())
        return _run(code, words, shell.user_ns)

    if shell.find_cell_magic("julia") is None:
        # `$x` and `{x}` are Julia's own syntax.
        shell.register_magic_function(no_var_expand(julia), "line_cell", "julia")


def _run(code: str, words: list[str], namespace: dict[str, Any]) -> Any:
    variables = [_variable(word, namespace) for word in words]
    with _without_juliacalls_magic():
        was_rebound = {
            name: _bind(name, namespace[name])
            for way, name in variables
            if way != ">" and name in namespace
        }
        is_quiet = _ENDS_IN_SEMICOLON.fullmatch(code.rstrip().rpartition("\n")[2]) is not None
        value = _gate.request("evaluate_cell", code, is_quiet)
    for way, name in variables:
        # A tensor that Julia only used stays the same object, with its graph.
        if way == ">" or (not way and (name not in was_rebound or was_rebound[name]())):
            namespace[name] = _gate.request("get_variable", name)
    return value


def _bind(name: str, value: Any) -> Any:
    return _gate.request("variable_setter", name)(value)


def _variable(word: str, namespace: dict[str, Any]) -> tuple[str, str]:
    from IPython.core.error import UsageError

    match = _VARIABLE.fullmatch(word)
    if match is None:
        raise UsageError(
            f"{word!r} is not a variable. Write `%%julia <to_julia >to_python both_ways`, and "
            "begin the code on the next line."
        )
    if match[1] == "<" and match[2] not in namespace:
        raise UsageError(f"Python has no variable {match[2]} to send to Julia. Define it first.")
    return match[1], match[2]


@contextlib.contextmanager
def _without_juliacalls_magic() -> Iterator[None]:
    """If the cell starts Julia through juliacall, that must not take the next cell over."""
    with contextlib.ExitStack() as undo:
        if not _gate.is_connected() and _AUTOLOAD not in os.environ:
            os.environ[_AUTOLOAD] = "no"
            undo.callback(os.environ.pop, _AUTOLOAD)
        yield
