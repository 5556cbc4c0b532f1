"""The words of a cure: a step for each kind of holder, and then how to avoid the leak."""

from collections.abc import Sequence

from pybridge._report.owners import Kind, Owner, Path, prefixes, spell_path

_STEPS: dict[Kind, str] = {  # in order: a part cannot be named once its variable has gone
    "hook": "remove() the hooks in {}",
    "cache": "call cache_clear() on {}",
    "attribute": "set {} to None",
    "traceback": "set {} to None",
    "variable": "del {}",
    "ours": "leave {}, which pybridge needs",
    "history": "run %reclaim",
    "global": "set {} to nothing in Julia",
    "constant": "empty! or release! what is in {} in Julia",
    "constant array": "restart without the const on {}, whose arrays Julia never frees",
    "running": "let its Julia function or scope end",
    "node hook": "remove() the hook on a grad_fn, which no collector sees into",
    "context": "use ctx.save_for_backward, since a Function's ctx and its output hold each other",
    "gradient": "set .grad to None on each tensor in gc.get_objects() where it has a grad_fn, "
    "since create_graph=True makes a cycle that no collector sees",
    "outside": "let any call or loop that uses it end, or del the compiled object that has it",
}
_LAST_STEPS: dict[Kind, str] = {  # by the kind of the row
    "ring": "call reclaim(); the next copy to or from a device makes them again",
    "bridge": "del the Python object for which Julia keeps it; then call reclaim()",
    "queued": "call reclaim(), or wait for the next call to Julia",
    "uncollected": "call reclaim(); what that leaves is held by a running Julia function or loop",
}
# The kinds whose holder chose what to store.
_STORING = frozenset({"variable", "attribute", "hook", "cache", "global", "constant", "running"})


def _in_order(holders: Sequence[Owner]) -> list[Owner]:
    """By kind, and with `trainer.model.cache` before `trainer.model`."""
    heights: dict[Path, int] = {}
    for holder in holders:
        for height, path in enumerate(prefixes(holder.path), start=1):
            heights[path] = max(height, heights.get(path, 0))
    kinds = list(_STEPS)
    to_act_on = (holder for holder in holders if holder.kind in _STEPS)
    return sorted(to_act_on, key=lambda x: (kinds.index(x.kind), heights.get(x.path, 0)))


def _steps(holders: Sequence[Owner]) -> list[str]:
    names: dict[str, dict[str, None]] = {}
    for holder in _in_order(holders):
        name, step = spell_path(holder.path).removeprefix("Julia's "), _STEPS[holder.kind]
        function, is_local, variable = name.partition("(): ")
        if is_local and "{}" in step:
            name, step = variable, f"in {function}(), {step}"
        names.setdefault(step, {})[name] = None
    return [step.replace("{}", ", ".join(named), 1) for step, named in names.items()]


def cure(row: Owner, holders: Sequence[Owner], *, pins_graphs: bool, pins_bases: bool) -> str:
    steps = _steps(holders)
    if not steps:
        return _LAST_STEPS.get(row.kind, "call reclaim()")
    text = "; ".join([*steps, "then call reclaim()"])
    if row.is_operator:
        return f"{text}. An operator keeps its graph unless it is made with keep_graph off"
    if row.kind in _STORING and pins_graphs:
        return f"{text}. To keep no graph, store x.detach(), x.item() or to_host(x)"
    if row.kind in _STORING and pins_bases:
        return f"{text}. To keep no larger tensor, store x.clone() of a view, or an array's copy"
    return text
