"""A state that nests lists, tuples and dicts, as the flat dict that crosses to Julia.

A container's own entry is a string that gives its kind and its items' names, and each item is under
the container's key joined to its name. `training/nested_state.jl` reads and writes the same.
"""

from collections.abc import Mapping
from typing import Any

State = dict[str, Any]

JOINT = "\0"
_KINDS: dict[type, str] = {list: "vector", tuple: "tuple", dict: "named"}


def is_nested(state: State) -> bool:
    return not _KINDS.keys().isdisjoint(map(type, state.values()))


def is_container(value: Any) -> bool:
    """Of a flat state's entries."""
    return type(value) is str and value.startswith(JOINT)


def flattened(state: Mapping[str, Any]) -> State:
    flat = {}

    def put(key: str, value: Any) -> None:
        kind = _KINDS.get(type(value))
        if kind is None or (kind == "named" and not all(type(name) is str for name in value)):
            flat[key] = value
            return
        items = value if kind == "named" else {str(i): item for i, item in enumerate(value)}
        flat[key] = JOINT.join(["", kind, *items])
        for name, item in items.items():
            put(key + JOINT + name, item)

    for key, value in state.items():
        put(key, value)
    return flat


def nested(flat: State) -> State:
    def take(key: str) -> Any:
        if not is_container(value := flat.get(key)):
            return value
        _, kind, *names = str(value).split(JOINT)
        items = {name: take(key + JOINT + name) for name in names}
        return items if kind == "named" else (list if kind == "vector" else tuple)(items.values())

    return {key: take(key) for key in flat if JOINT not in key}
