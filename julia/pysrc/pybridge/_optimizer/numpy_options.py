"""Options that are NumPy's scalars, in a checkpoint.

``weights_only=True`` refuses those, so they are stored as plain numbers, and their types beside
them. Without the types, a run that had a Float32 rate would resume with a Float64 one.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy

from pybridge._exchange.values import unbox_numpy_scalar
from pybridge._optimizer.checkpoints import unfit

KEY = "numpy_options"  # each scalar's path from ``param_groups``, with the name of its type

Path = tuple[Any, ...]


def _mapped(f: Callable[[Path, Any], Any], value: Any, path: Path = ()) -> Any:
    if type(value) is dict:
        return {key: _mapped(f, item, (*path, key)) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_mapped(f, item, (*path, i)) for i, item in enumerate(value))
    return f(path, value)


def stored(saved: dict[str, Any]) -> dict[str, Any]:
    types: list[tuple[Path, str]] = []

    def plain(path: Path, value: Any) -> Any:
        if not (unboxed := unbox_numpy_scalar(value)):
            return value
        types.append((path, unboxed[0]))
        return unboxed[1]

    groups = _mapped(plain, saved["param_groups"])
    return saved | {"param_groups": groups, KEY: types} if types else saved


def restored(groups: list[Any], saved: Mapping[str, Any]) -> list[Any]:
    """An option stays plain if it was since given a value that its type cannot hold."""
    try:
        types = {tuple(path): numpy.dtype(name).type for path, name in saved.get(KEY, ())}
    except (TypeError, ValueError):
        raise unfit(f"its entry {KEY!r} is not a list of paths and types") from None

    def typed(path: Path, value: Any) -> Any:
        if path in types and isinstance(value, (int, float, complex)):
            with contextlib.suppress(OverflowError, TypeError, ValueError):
                if (scalar := types[path](value)).item() == value:
                    return scalar
        return value

    return _mapped(typed, list(groups)) if types else groups
