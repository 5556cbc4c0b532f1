"""Where the walk starts, from the names that users know best to those they know least."""

import gc
import re
import sys
import threading
import traceback
import types
from collections.abc import Container, Iterator
from typing import Any

from pybridge._memory import idle_rings
from pybridge._report.edges import frame_locals, instance_dict
from pybridge._report.julia import Julia
from pybridge._report.nameless import visit_nameless
from pybridge._report.owners import UNCOLLECTED, Kind
from pybridge._report.references import References
from pybridge._report.strays import ancestry, references_from_outside, untracked_holders
from pybridge._report.walk import Found, Root, Walk

STORED_ERRORS = ("last_traceback", "last_exc", "last_value")
HISTORY_NAME = re.compile(r"_{1,3}|_\d+")
RECENT_OUTPUTS = ("_", "__", "___")


def running_shell() -> Any:
    """IPython's shell, if this is one."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython and get_ipython()


def is_history(shell: Any, name: str, value: Any) -> bool:
    """Whether the shell made this variable. A user may have assigned to `_` too."""
    ours = name in shell.user_ns_hidden and shell.user_ns_hidden[name] is value
    return ours and HISTORY_NAME.fullmatch(name) is not None


def _frames() -> list[types.FrameType]:
    """Every running frame outside pybridge, the caller's first."""
    tops = sys._current_frames()
    del tops[threading.get_ident()]  # this very frame, which must not hold itself
    stacks = [sys._getframe(1), *tops.values()]
    return [
        frame
        for top in stacks
        for frame, _ in traceback.walk_stack(top)
        if not str(frame.f_globals.get("__name__")).startswith("pybridge.")
    ]


def _locals(frames: list[types.FrameType]) -> Iterator[Root]:
    for frame in frames:
        for name, value in frame_locals(frame):
            yield Root(f"{frame.f_code.co_name}(): {name}", value)


def _shell_roots(shell: Any) -> Iterator[Root]:
    """All that `%reclaim` drops."""
    for number, value in list(shell.user_ns.get("_oh", {}).items()):
        yield Root(f"Out[{number}]", value, "history")
    for name, value in list(shell.user_ns_hidden.items()):
        if HISTORY_NAME.fullmatch(name):
            yield Root(name, value, "history")
    yield from (Root(x, getattr(shell.displayhook, x), "history") for x in RECENT_OUTPUTS)
    yield from (Root(f"sys.{x}", getattr(sys, x, None), "history") for x in STORED_ERRORS)
    results = instance_dict(shell.last_execution_result).values()
    for value in (*results, getattr(shell.InteractiveTB, "tb", None)):
        yield Root("the last cell's result", value, "history")


def _other_modules(
    frames: list[types.FrameType], main: dict[str, Any], within: Container[int]
) -> Iterator[Root]:
    namespaces = {id(f.f_globals): (f.f_globals.get("__name__"), f.f_globals) for f in frames}
    for module_name, module in reversed(list(sys.modules.items())):  # one may have two names
        namespaces[id(instance_dict(module))] = module_name, instance_dict(module)
    for prefix, namespace in namespaces.values():
        for name, value in list(namespace.items()) if namespace is not main else ():
            is_stored_error = prefix == "sys" and name in STORED_ERRORS
            if id(value) in within and not is_stored_error and value is not idle_rings:
                is_ours = str(prefix).startswith("pybridge.")
                yield Root(f"{prefix}.{name}", value, "ours" if is_ours else "variable")


def _members(cls: type) -> dict[str, Any]:
    [members] = gc.get_referents(type.__dict__["__dict__"].__get__(cls))
    return members  # type: ignore[no-any-return]


def _classes(classes: list[type], within: Container[int]) -> Iterator[Root]:
    """Classes' attributes, such as a cached method."""
    for cls in classes:
        for attribute, item in list(_members(cls).items()):
            if id(item) in within:
                name = type.__dict__["__qualname__"].__get__(cls)
                name = f"{_members(cls).get('__module__')}.{name}".removeprefix("__main__.")
                yield Root(f"{name}.{attribute}", item)


def _in_julia(julia: Julia, *kinds: Kind) -> Iterator[Root]:
    for hold in julia.holds:
        if hold.kind in kinds and not hold.address:
            name = UNCOLLECTED if hold.kind == "uncollected" else hold.name
            yield Root(name, hold.value, hold.kind, hold.made_at)


def walk_everything(torch: Any, julia: Julia, references: References) -> list[Found]:
    frames = _frames()
    # Before the heap is listed, or `frame_locals` could not empty a frame's copy of its variables.
    callers, outer = list(_locals(frames[:1])), list(_locals(frames[1:]))
    heap = gc.get_objects()  # before the walk, so that it has none of the walk's own objects
    walk, shell = Walk(torch, julia, references), running_shell()
    namespace = shell.user_ns if shell else instance_dict(sys.modules.get("__main__"))
    hidden = shell.user_ns_hidden if shell else {}
    classes = [x for x in heap if issubclass(type(x), type)]
    # Each of these leads everywhere, under a name that would tell the user nothing.
    walk.fence_off([shell, hidden, julia, julia.holds, *julia.holds])
    walk.fence_off([*callers, *outer])
    walk.fence_off([*frames, *(frame.f_globals for frame in frames)])
    walk.fence_off([instance_dict(shell), namespace, *map(_members, classes)])
    walk.fence_off(map(instance_dict, list(sys.modules.values())))
    if shell:
        keepers = (shell.displayhook, shell.InteractiveTB, shell.last_execution_result)
        walk.fence_off([namespace.get("_oh"), *keepers, *map(instance_dict, keepers)])

    variables = [
        Root(name, value)
        for name, value in list(namespace.items())
        if not (name in hidden and hidden[name] is value)
    ]
    errors = (Root(f"sys.{x}", getattr(sys, x, None), "traceback") for x in STORED_ERRORS)
    walk.visit([*variables, *callers])
    walk.visit(_shell_roots(shell) if shell else errors)
    walk.visit(_in_julia(julia, "global", "constant"))
    walk.visit([Root("pybridge's pinned buckets", idle_rings, "ring")])

    strays, within = _search(heap, walk, torch, julia, outer)
    del heap
    outside = references_from_outside(strays)  # before the walk adds references of its own
    walk.visit(outer, within)
    walk.visit(_other_modules(frames, namespace, within), within)
    walk.visit(_classes(classes, within), within)
    walk.visit((Root(f"get_ipython().{k}", x) for k, x in instance_dict(shell).items()), within)
    walk.visit(_in_julia(julia, "running"), within)
    walk.visit_graphs()
    walk.visit(_in_julia(julia, "bridge"), within)
    walk.visit(_in_julia(julia, "queued", "uncollected"))
    walk.visit_graphs()
    visit_nameless(walk, torch, julia, strays, outside)
    return walk.found()


def _search(
    heap: list[Any], walk: Walk, torch: Any, julia: Julia, outer: list[Root]
) -> tuple[dict[int, Any], set[int]]:
    """The objects that lead to memory and are not yet seen; and the ids of all that lead to it."""
    kinds = set(map(type, heap))
    wrappers = {kind for kind in kinds if issubclass(kind, julia.value_classes)}
    kinds = wrappers | set(filter(walk.has_memory, kinds))
    holders = walk.leading_to_memory()
    holders += [
        x
        for x in heap
        if type(x) in kinds and not walk.has_seen(x)
        if type(x) not in wrappers or julia.holds_in(x)
    ]
    variables = [root.value for root in outer]
    for module in list(sys.modules.values()):  # `gc.freeze` takes these out of the heap
        variables += instance_dict(module).values()
    holders += untracked_holders(heap, variables, set(map(id, holders)), torch.Tensor)
    strays = ancestry(heap, holders, walk.has_seen)
    return strays, {*strays, *map(id, holders)}
