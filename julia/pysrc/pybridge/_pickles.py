"""What a pickle of Julia's results calls when it loads. Stored files name this, so it must stay."""

import pickle
from typing import Any

from pybridge import _gate
from pybridge._errors import JuliaError
from pybridge._exchange.values import named_tuple_class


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
    return named_tuple_class(*names)(*values)  # type: ignore[misc]
