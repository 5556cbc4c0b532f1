"""The report: who holds the memory, and what frees it."""

import gc
import importlib
from dataclasses import dataclass
from typing import Any, NamedTuple

from pybridge._report.census import Account, take_census
from pybridge._report.cures import cure
from pybridge._report.devices import DeviceUse, device_uses
from pybridge._report.owners import spell_path
from pybridge._report.references import References


class Holder(NamedTuple):
    """A row of the report. Doing what its cure says frees its bytes. No byte is in two rows.

    Attributes:
        name: The variable, or the part of one, with the shortest path to the memory.
        device: Where the memory is.
        nbytes: How much the cure frees, at least.
        graph_bytes: The part that autograd graphs keep, with their own nodes.
        base_bytes: The part that views keep alive and do not use.
        largest: The tensor within that keeps the most.
        also_held_by: Every other holder that must let go. Those that hold the most are first.
        made_at: While tracing, the line where Julia took it.
        cure: The steps that free it, in order.
    """

    name: str
    device: str
    nbytes: int
    graph_bytes: int
    base_bytes: int
    largest: str
    also_held_by: tuple[str, ...]
    made_at: str | None
    cure: str


@dataclass(frozen=True, repr=False)
class Report:
    """What `report` gives. It prints as a table, and has only numbers and names.

    Attributes:
        devices: A `DeviceUse` for the CPU, and for each device in use.
        holders: A `Holder` for each row, the largest first.
    """

    devices: tuple[DeviceUse, ...]
    holders: tuple[Holder, ...]

    def to_dict(self) -> dict[str, Any]:
        """The same data in dicts and lists, which JSON can store."""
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


def _holder(account: Account, references: References) -> Holder:
    owner = account.owner
    name = spell_path(owner.path)
    holders = sorted(references.needed(account.holders()), key=lambda x: x.serial != owner.serial)
    others = dict.fromkeys(spell_path(x.path) for x in holders if x.serial != owner.serial)
    others.pop(name, None)
    _, largest = max(account.by_path.values(), key=lambda entry: entry[0])
    pins_graphs = account.graph_bytes > account.nbytes / 4
    pins_bases = account.base_bytes > account.nbytes / 2
    return Holder(
        name,
        account.device,
        account.nbytes,
        account.graph_bytes,
        account.base_bytes,
        name if owner.kind in ("outside", "garbage", "uncollected") else spell_path(largest),
        tuple(others),
        owner.made_at,
        cure(owner, holders, pins_graphs=pins_graphs, pins_bases=pins_bases),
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

    It frees nothing, keeps nothing alive, and starts neither Julia nor a device.
    """
    return take_report(with_arrays=True)


def take_report(*, with_arrays: bool) -> Report:
    collecting = gc.isenabled()
    gc.disable()  # the walk allocates enough to start a collection, which would change the answer
    try:
        census = take_census(with_arrays=with_arrays)
        devices = device_uses(census)
        holders = [_holder(account, census.references) for account in census.accounts]
        holders += _unfound(devices, holders)
        return Report(tuple(devices), tuple(sorted(holders, key=lambda holder: -holder.nbytes)))
    finally:
        if collecting:
            gc.enable()


def report_for_julia() -> tuple[Any, ...]:
    taken = report()
    return list(taken.devices), list(taken.holders), str(taken), taken._repr_html_()
