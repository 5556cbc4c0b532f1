"""What a pickle of Julia's results calls when it loads. Stored files name this, so it must stay."""

import functools
import pickle
import runpy
import sys
from typing import Any

from pybridge import _gate
from pybridge._errors import JuliaError
from pybridge._hosts.locate import package_folder


def julia_value(data: bytes) -> Any:
    """What Julia's ``serialize`` wrote."""
    try:
        return _gate.request("deserialize_for_python", data.decode(errors="surrogateescape"))
    except JuliaError as error:
        raise pickle.UnpicklingError(
            "a pickled Julia value could not be loaded. First load the packages, and define the "
            f"functions and types, that it names, in the Julia version that saved it: {error}"
        ) from error


def named_tuple(names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    """A Julia NamedTuple, of the class that Julia's results have. This starts no Julia."""
    running = sys.modules.get("_pybridge_values")
    return (vars(running) if running else _helpers())["named_tuple_class"](*names)(*values)


@functools.cache
def _helpers() -> dict[str, Any]:
    return runpy.run_path(str(package_folder() / "python/values.py"))
