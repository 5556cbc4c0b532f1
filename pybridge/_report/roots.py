"""Where the walk starts, from the names that users know best to those they know least."""

import re
import sys
import threading
import traceback
import types
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from pybridge import _gate
from pybridge._report.edges import frame_locals, instance_dict
from pybridge._report.strays import ancestry, held_from_outside
from pybridge._report.walk import Found, Root, Walk

STORED_ERRORS = ("last_traceback", "last_exc", "last_value")
HISTORY_NAME = re.compile(r"_{1,3}|_\d+")


class Hold(NamedTuple):
    """One of Julia's, as `julia/src/report/report.jl` lists them."""

    name: str
    value: Any  # a Python object, or a handle's torch storage, or None
    address: int  # of a handle's memory
    nbytes: int
    queued: bool
    made_at: str | None


def julia_holds() -> list[Hold]:
    _gate.join_running_julia()
    return [Hold(*hold) for hold in _gate.request("holdings")] if _gate.can_enter() else []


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
            elif issubclass(type(value), type):
                for attribute, item in list(type.__dict__["__dict__"].__get__(value).items()):
                    if id(item) in within:
                        yield Root(f"{module_name}.{name}.{attribute}", item)


def walk_everything(torch: Any, holds: list[Hold]) -> list[Found]:
    walk, shell, frames = Walk(torch), running_shell(), _frames()
    namespace = shell.user_ns if shell else instance_dict(sys.modules.get("__main__"))
    hidden = shell.user_ns_hidden if shell else {}
    # Each of these leads everywhere, under a name that would tell the user nothing.
    walk.fence_off([shell, hidden, holds, *holds, *frames, *(frame.f_globals for frame in frames)])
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
    walk.visit(
        Root(hold.name, hold.value, "queued" if hold.queued else "julia", hold.made_at)
        for hold in holds
        if not hold.address
    )

    strays = ancestry(torch.Tensor, walk.has_seen)
    if strays:
        outside = held_from_outside(strays)  # before the walk adds references of its own
        walk.visit(_locals(frames[1:]), strays)
        walk.visit(_other_modules(strays), strays)
        walk.visit((Root(f"get_ipython().{k}", x) for k, x in instance_dict(shell).items()), strays)
        rest = list(strays.values())
        strays |= {id(outside): None, id(rest): None}
        walk.visit([Root("a reference from outside Python", outside, "outside")], strays)
        walk.visit([Root("unreachable cycles", rest, "garbage")], strays)
    return walk.finish()
