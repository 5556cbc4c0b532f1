"""What an object refers to, with the name that a user would write for each reference.

Nothing here runs the object's own code: properties, `__getattr__` and `__iter__` may do anything.
"""

import collections
import gc
import inspect
import reprlib
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, Literal

# How a reference is written: `.key`, `[key]`, as a frame's local, or not at all.
Step = Literal["attribute", "item", "local", "unnamed"]
Edge = tuple[Step, Any, Any]  # the step, its key, and what it leads to

LEAVES = frozenset({str, bytes, int, float, complex, bool, type(None), types.CodeType})


def instance_dict(value: Any) -> dict[str, Any]:
    try:
        found = object.__getattribute__(value, "__dict__")
    except Exception:
        return {}
    return found if type(found) is dict else {}


def class_attribute(kind: type, name: str) -> Any:
    """A class's attribute, without running a descriptor or the metaclass's code."""
    namespaces = map(type.__dict__["__dict__"].__get__, type.__dict__["__mro__"].__get__(kind))
    return next((names[name] for names in namespaces if name in names), None)


class _NoArray:
    pass


def array_class() -> Any:
    """NumPy's, which the collector neither tracks nor sees into."""
    return getattr(sys.modules.get("numpy"), "ndarray", _NoArray)


def whole_array(array: Any) -> Any:
    """The NumPy array that this is a view of, or itself."""
    kind = array_class()
    while issubclass(type(base := kind.base.__get__(array)), kind):
        array = base
    return array


def last_base(array: Any) -> Any:
    """What owns the memory of a NumPy array, if no array does."""
    return array_class().base.__get__(whole_array(array))


def frame_locals(frame: types.FrameType) -> list[tuple[str, Any]]:
    """A function frame's variables, leaving no copy of them behind."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return []  # a module's or a class's namespace, which is reached by its own name
    names = frame.f_locals
    found = list(names.items())
    # Before Python 3.13 this is a snapshot that the frame keeps, and it would outlive a `del`.
    if type(names) is dict and sys.getrefcount(names) <= 3:
        names.clear()
    return found


def edges(value: Any) -> Iterable[Edge]:
    kind = type(value)
    if kind in (list, tuple, collections.deque):
        return [("item", index, item) for index, item in enumerate(value)]
    if kind is types.FrameType:
        function = value.f_code.co_name
        return [("local", (function, name), item) for name, item in frame_locals(value)]
    if kind is types.TracebackType:
        return [("unnamed", None, value.tb_frame), ("unnamed", None, value.tb_next)]
    if kind is types.FunctionType:  # but not its globals, which are reached by their own names
        code = value.__code__
        cells = zip(code.co_freevars, value.__closure__ or (), strict=True)
        parts = (value.__defaults__, value.__kwdefaults__, value.__dict__)
        closed_over: list[Edge] = [("local", (code.co_name, name), cell) for name, cell in cells]
        return [*closed_over, *(("unnamed", None, part) for part in parts)]
    return _general_edges(value, kind)


def _general_edges(value: Any, kind: type) -> Iterator[Edge]:
    if issubclass(kind, dict):
        for key, item in list(dict.items(value)):
            yield "item", key if type(key) in LEAVES else ..., item  # a path must pin nothing
            yield "unnamed", None, key
        if kind is dict:
            return
    attributes = instance_dict(value)
    for name, item in list(attributes.items()):
        yield "attribute", name, item
    if issubclass(kind, array := array_class()) and array.dtype.__get__(value).kind == "O":
        for item in array.flat.__get__(value):
            yield "item", ..., item
    named = {id(attributes), *map(id, attributes.values())}  # Python 3.13 lists these values too
    for item in gc.get_referents(value):
        if id(item) not in named:
            yield "unnamed", None, item


def spell(step: Step, key: Any) -> str:
    if step == "attribute":
        return f".{key}"
    if step == "item":
        return f"[{'...' if key is ... else reprlib.repr(key)}]"
    if step == "local":
        return f" > {key[1]} in {key[0]}()"
    return ""
