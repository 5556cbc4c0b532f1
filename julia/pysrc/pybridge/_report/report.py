"""The report: who holds the memory, and what frees it."""

import gc
import importlib
from dataclasses import dataclass
from typing import Any, NamedTuple

from pybridge._report.census import Account, take_census
from pybridge._report.devices import DeviceUse, device_uses
from pybridge._report.owners import spell_path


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
        return _display().as_text(self)  # type: ignore[no-any-return]

    def __rich__(self) -> Any:
        return _display().as_tables(self)

    def _repr_html_(self) -> str:
        return _display().as_html(self)  # type: ignore[no-any-return]


def _display() -> Any:
    return importlib.import_module("pybridge._report.display")  # late, since it imports rich


def _holder(account: Account) -> Holder:
    owner = account.owner
    name = spell_path(owner.path)
    base_bytes = max(account.base_bytes, 0)
    cure = owner.cure(
        pins_graphs=account.graph_bytes > account.nbytes / 4,
        pins_bases=base_bytes > account.nbytes / 2,
    )
    _, largest = max(account.by_path.values(), key=lambda entry: entry[0])
    others = dict.fromkeys(spell_path(other.path) for other in owner.others)
    return Holder(
        name,
        account.device,
        account.nbytes,
        account.graph_bytes,
        base_bytes,
        name if owner.kind in ("outside", "garbage", "uncollected") else spell_path(largest),
        tuple(other for other in others if other != name),
        owner.made_at,
        cure,
    )


def _unfound(devices: list[DeviceUse], holders: list[Holder]) -> list[Holder]:
    """What each device's allocator counts, and no tensor that Python can see accounts for."""
    name, cure = "no name", "torch holds it in C++: a workspace, a compiled graph, or rounding"
    rows = []
    for use in devices:
        nbytes = use.in_use - sum(x.nbytes for x in holders if x.device == use.device)
        if nbytes > 0:
            rows.append(Holder(name, use.device, nbytes, 0, 0, name, (), None, cure))
    return rows


def report() -> Report:
    """Say how much memory each device has in use, who holds it, and what frees it.

    It frees nothing, pins nothing, and starts neither Julia nor a device.
    """
    return take_report(with_arrays=True)


def take_report(*, with_arrays: bool) -> Report:
    collecting = gc.isenabled()
    gc.disable()  # the walk allocates enough to start a collection, which would change the answer
    try:
        census = take_census(with_arrays=with_arrays)
        devices = device_uses(census)
        holders = list(map(_holder, census.accounts))
        holders += _unfound(devices, holders)
        return Report(tuple(devices), tuple(sorted(holders, key=lambda holder: -holder.nbytes)))
    finally:
        if collecting:
            gc.enable()


def report_for_julia() -> tuple[Any, ...]:
    taken = report()
    return list(taken.devices), list(taken.holders), str(taken), taken._repr_html_()
