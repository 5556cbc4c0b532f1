"""Where the walk starts, from the names that users know best to those they know least."""

import collections
import gc
import re
import sys
import threading
import traceback
import types
from collections.abc import Container, Iterator
from typing import Any

from pybridge import _torch_private as private
from pybridge._memory import idle_rings
from pybridge._report.edges import frame_locals, instance_dict
from pybridge._report.julia import Julia
from pybridge._report.owners import Kind
from pybridge._report.strays import ancestry, references_from_outside
from pybridge._report.walk import Found, Root, Walk

STORED_ERRORS = ("last_traceback", "last_exc", "last_value")
HISTORY_NAME = re.compile(r"_{1,3}|_\d+")
UNCOLLECTED = "Julia's garbage"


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
    for number, value in list(shell.user_ns.get("_oh", {}).items()):
        yield Root(f"Out[{number}]", value, "history")
    for name, value in list(shell.user_ns.items()):
        if is_history(shell, name, value):
            yield Root(name, value, "history")


def _other_modules(within: Container[int]) -> Iterator[Root]:
    for module_name, module in list(sys.modules.items()):
        for name, value in list(instance_dict(module).items()):
            if id(value) in within:
                yield Root(f"{module_name}.{name}", value)


def _classes(within: Container[int]) -> Iterator[Root]:
    """Classes' attributes, such as a cached method."""
    for cls in [x for x in gc.get_objects() if issubclass(type(x), type)]:
        members = type.__dict__["__dict__"].__get__(cls)
        for attribute, item in list(members.items()):
            if id(item) in within:
                name = f"{members.get('__module__')}.{type.__dict__['__qualname__'].__get__(cls)}"
                yield Root(f"{name.removeprefix('__main__.')}.{attribute}", item)


def _in_julia(julia: Julia, *kinds: Kind) -> Iterator[Root]:
    for hold in julia.holds:
        if hold.kind in kinds and not hold.address:
            name = UNCOLLECTED if hold.kind == "uncollected" else hold.name
            yield Root(name, hold.value, hold.kind, hold.made_at)


def _from_outside(torch: Any, julia: Julia, value: Any, references: int) -> Root:
    """The likeliest holder of an object that neither language's variables reach."""
    kind = type(value)
    if issubclass(kind, torch.autograd.function.BackwardCFunction):
        return Root(f"the ctx of {kind.__name__.removesuffix('Backward')}", value, "context")
    is_table = kind in (dict, collections.OrderedDict) and value
    if is_table and all(type(key) is int and callable(x) for key, x in value.items()):
        return Root("a hook on a grad_fn", value, "node hook")
    count = private.tensor_users if issubclass(kind, torch.Tensor) else None
    in_torch = count is not None and count(value) > 1  # which takes one
    if julia.has_wrappers and references > in_torch:
        return Root(UNCOLLECTED, value, "uncollected")
    return Root("a reference from outside Python", value, "outside")


def _visit_nameless(
    walk: Walk, torch: Any, julia: Julia, strays: dict[int, Any], outside: dict[int, int]
) -> None:
    walk.visit(_in_julia(julia, "queued", "uncollected"))
    walk.visit_graphs()
    left = {key: x for key, x in strays.items() if not walk.has_seen(x)}
    tensors = [x for x in left.values() if issubclass(type(x), torch.Tensor)]
    # What a graph keeps seems to be held from outside, so whoever holds the graph goes first.
    in_graphs = walk.kept_by_graphs_of(tensors) if tensors else set()
    for keys in (left.keys() - in_graphs, left.keys() & in_graphs):
        roots = [
            _from_outside(torch, julia, left[key], outside[key]) for key in keys & outside.keys()
        ]
        for batch in (
            [root for root in roots if root.kind != "outside"],
            [root for root in roots if root.kind == "outside"],
            [Root("unreachable cycles", left[key], "garbage") for key in keys],
        ):
            walk.visit((root for root in batch if not walk.has_seen(root.value)), strays)
            walk.visit_graphs()


def walk_everything(torch: Any, julia: Julia) -> list[Found]:
    frames = _frames()
    found = _walk_from(frames, torch, julia)
    # While the search held a frame's copy of its variables, `frame_locals` could not empty it.
    for frame in frames:
        frame_locals(frame)
    return found


def _walk_from(frames: list[types.FrameType], torch: Any, julia: Julia) -> list[Found]:
    walk, shell = Walk(torch, julia), running_shell()
    namespace = shell.user_ns if shell else instance_dict(sys.modules.get("__main__"))
    hidden = shell.user_ns_hidden if shell else {}
    # Each of these leads everywhere, under a name that would tell the user nothing.
    walk.fence_off([shell, hidden, julia, julia.holds, *julia.holds])
    walk.fence_off([*frames, *(frame.f_globals for frame in frames)])
    walk.fence_off([instance_dict(shell), namespace])
    walk.fence_off(map(instance_dict, list(sys.modules.values())))

    variables = [
        Root(name, value)
        for name, value in list(namespace.items())
        if not (name in hidden and hidden[name] is value)
    ]
    walk.visit([*variables, *_locals(frames[:1])])
    walk.visit(_shell_roots(shell) if shell else ())
    walk.visit(Root(f"sys.{x}", getattr(sys, x, None), "traceback") for x in STORED_ERRORS)
    walk.visit(_in_julia(julia, "global", "constant"))
    walk.visit([Root("pybridge's pinned buckets", idle_rings, "ring")])

    strays = ancestry(
        lambda x: not issubclass(type(x), julia.value_classes) or bool(julia.holds_in(x)),
        (torch.Tensor, *julia.value_classes),
        walk.has_seen,
        [root.value for root in _locals(frames[1:])],
    )
    outside = references_from_outside(strays)  # before the walk adds references of its own
    if strays:
        walk.visit(_locals(frames[1:]), strays)
        walk.visit(_other_modules(strays), strays)
        walk.visit(_classes(strays), strays)
        walk.visit((Root(f"get_ipython().{k}", x) for k, x in instance_dict(shell).items()), strays)
    walk.visit(_in_julia(julia, "running"), strays)
    walk.visit_graphs()
    walk.visit(_in_julia(julia, "bridge"), strays)
    _visit_nameless(walk, torch, julia, strays, outside)
    return walk.finish()
