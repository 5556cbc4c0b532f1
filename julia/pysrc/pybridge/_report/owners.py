"""The names to which memory is charged, and what frees each kind."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pybridge._report.edges import spell

Kind = Literal[
    "variable",
    "model",
    "optimizer",
    "attribute",  # of a module, and neither a parameter nor a buffer
    "hook",
    "cache",
    "operator",
    "ring",
    "history",
    "traceback",
    "global",  # Julia's, from here
    "constant",
    "running",
    "bridge",
    "queued",
    "uncollected",
    "node hook",  # with no name, from here
    "context",
    "outside",
    "garbage",
]
IN_JULIA = frozenset({"global", "constant", "running", "bridge", "uncollected"})
NAMELESS = frozenset({"uncollected", "node hook", "context", "outside", "garbage"})
Path = tuple[Any, ...]  # (name,) or (the parent's path, step, key)

_CURES: dict[Kind, str] = {
    "variable": "del it, or clear it",
    "model": "del it and its optimizer, or call pybridge.release on both",
    "optimizer": "del the optimizer, or call pybridge.release on it",
    "attribute": "the module keeps it: clear it, or set it to None",
    "hook": "a hook collects it: clear what the hook fills, or call remove() on the hook's handle",
    "cache": "call cache_clear() on it",
    "operator": "the operator keeps its graph: release it, or make it with keep_graph off",
    "ring": "call pybridge.reclaim(); the next copy to or from a device makes them again",
    "history": "run %reclaim",
    "traceback": "run %reclaim, or set sys.last_traceback, last_value and last_exc to None",
    "global": "set it to nothing in Julia, then call reclaim()",
    "constant": "empty it in Julia, or release! it, then call reclaim()",
    "running": "it is in use until its Julia function or scope ends; then call reclaim()",
    "bridge": "Julia keeps it for an object of Python's: del that, then call reclaim()",
    "queued": "the next bridge call, or reclaim(), frees it",
    "uncollected": "call reclaim(); what that leaves is a variable of a running Julia function",
    "node hook": "no collector sees into a graph's hooks: call remove() on the hook's handle",
    "context": "a Function's ctx and its output hold each other: use ctx.save_for_backward",
    "outside": "compiled code holds it, such as torch's own: del the object that it was given to",
    "garbage": "call pybridge.reclaim()",
}
# The kinds whose holder chose what to store.
_STORING = frozenset({"variable", "attribute", "hook", "cache", "global", "constant", "running"})


@dataclass(eq=False)
class Owner:
    path: Path
    kind: Kind
    made_at: str | None = None
    parent: "Owner | None" = None  # of which this is a part with a cure of its own
    others: list["Owner"] = field(default_factory=list)  # that reach the same memory

    @property
    def whole(self) -> "Owner":
        return self.parent.whole if self.parent else self

    def note_other(self, other: "Owner") -> None:
        is_new = other.whole is not self.whole and all(
            x.path is not other.path for x in self.others
        )
        if is_new and len(self.others) < 4 and other.kind not in NAMELESS:
            self.others.append(other)

    def cure(self, *, pins_graphs: bool, pins_bases: bool) -> str:
        cure = _CURES[self.kind]
        if self.kind in _STORING and pins_graphs:
            return f"it pins autograd graphs: store x.detach() or to_host(x) instead. Or {cure}"
        if self.kind in _STORING and pins_bases:
            return (
                "it is a view that pins a larger tensor: store x.clone(), or a copy of an array, "
                f"instead. Or {cure}"
            )
        return cure


def spell_path(path: Path) -> str:
    steps = []
    while len(path) > 1:
        path, step, key = path
        steps.append(spell(step, key))
    steps = [step for step in reversed(steps) if step]
    shown = steps if len(steps) <= 12 else [*steps[:6], "...", *steps[-5:]]
    return "".join([path[0], *shown])
