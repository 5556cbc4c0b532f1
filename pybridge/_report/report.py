"""The report: who holds the memory, and what frees it."""

import gc
from dataclasses import dataclass
from typing import Any, NamedTuple

from pybridge._report.census import Account, take_census
from pybridge._report.devices import DeviceUse, device_uses
from pybridge._report.walk import spell_path

_CURES = {
    "variable": "del it or clear it, or call pybridge.release on it",
    "model": "del it and its optimizer, or call pybridge.release on both",
    "optimizer": "del the optimizer, or call pybridge.release on it",
    "history": "run %reclaim",
    "traceback": "run %reclaim, or set sys.last_traceback, last_value and last_exc to None",
    "julia": "release! it in Julia, or make it inside a @scope; if Julia dropped it, reclaim()",
    "queued": "the next bridge call, or reclaim(), frees it",
    "outside": "if a Py or PyObject in Julia holds it, release! that or call reclaim()",
    "garbage": "call pybridge.reclaim()",
}


class Holder(NamedTuple):
    """A name, and the bytes charged to it. Each byte is charged to one holder."""

    name: str
    device: str
    nbytes: int
    graph_bytes: int  # the part that autograd graphs keep
    base_bytes: int  # the part that views pin and do not use
    largest: str  # the tensor within that pins the most
    also_held_by: tuple[str, ...]
    made_at: str | None  # for Julia's holds, while tracing
    cure: str


@dataclass(frozen=True, repr=False)
class Report:
    """Numbers and names only, so it pins nothing. It prints as a table."""

    devices: tuple[DeviceUse, ...]
    holders: tuple[Holder, ...]  # largest first

    def to_dict(self) -> dict[str, Any]:
        return {
            "devices": [device._asdict() for device in self.devices],
            "holders": [holder._asdict() for holder in self.holders],
        }

    def __repr__(self) -> str:
        from pybridge._report.display import as_text

        return as_text(self)

    def __rich__(self) -> Any:
        from pybridge._report.display import as_tables

        return as_tables(self)

    def _repr_html_(self) -> str:
        from pybridge._report.display import as_html

        return as_html(self)


def _holder(account: Account) -> Holder:
    owner = account.owner
    name = spell_path(owner.path)
    cure = _CURES[owner.kind]
    base_bytes = max(account.base_bytes, 0)
    if owner.kind == "variable" and account.graph_bytes > account.nbytes / 4:
        cure = "it pins autograd graphs: store x.detach() or pybridge.to_host(x) instead"
    elif owner.kind == "variable" and base_bytes > account.nbytes / 2:
        cure = "it is a view that pins a larger tensor: store x.clone() instead"
    _, largest = max(account.by_path.values(), key=lambda entry: entry[0])
    others = dict.fromkeys(spell_path(other.path) for other in owner.others)
    return Holder(
        name,
        account.device,
        account.nbytes,
        account.graph_bytes,
        base_bytes,
        name if owner.kind in ("outside", "garbage") else spell_path(largest),
        tuple(other for other in others if other != name),
        owner.made_at,
        cure,
    )


def report() -> Report:
    """Say how much memory each device has in use, who holds it, and what frees it.

    It frees nothing, pins nothing, and starts neither Julia nor a device.
    """
    collecting = gc.isenabled()
    gc.disable()  # the walk allocates enough to start a collection, which would change the answer
    try:
        census = take_census()
        holders = sorted(map(_holder, census.accounts), key=lambda holder: -holder.nbytes)
        return Report(tuple(device_uses(census)), tuple(holders))
    finally:
        if collecting:
            gc.enable()


def report_for_julia() -> tuple[Any, ...]:
    taken = report()
    return list(taken.devices), list(taken.holders), str(taken), taken._repr_html_()
