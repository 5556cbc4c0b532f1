"""Charging each byte of tensor memory to one holder."""

import bisect
import collections
import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pybridge import _torch_private as private
from pybridge._governor.readings import loaded_torch
from pybridge._report.julia import Hold, Julia
from pybridge._report.owners import IN_JULIA, NAMELESS, Owner, Path
from pybridge._report.roots import UNCOLLECTED, walk_everything
from pybridge._report.walk import Found


class Extent(NamedTuple):
    device: str
    start: int
    stop: int


@dataclass
class Holding:
    extent: Extent
    owner: Owner
    path: Path
    through_graph: bool = False
    own_bytes: int | None = None  # of the tensor, which may be a small view of the extent
    in_julia: bool = False


@dataclass
class Account:
    """What one owner is charged on one device."""

    owner: Owner
    device: str
    nbytes: int = 0
    graph_bytes: int = 0
    base_bytes: int = 0
    by_path: dict[int, tuple[int, Path]] = field(default_factory=dict)

    def charge(self, holding: Holding, nbytes: int) -> None:
        self.nbytes += nbytes
        if holding.through_graph:
            self.graph_bytes += nbytes
        elif holding.own_bytes is not None:  # later views of the same extent use some of the rest
            self.base_bytes += nbytes - holding.own_bytes
        before, _ = self.by_path.get(id(holding.path), (0, None))
        self.by_path[id(holding.path)] = before + nbytes, holding.path


class Census(NamedTuple):
    accounts: list[Account]
    held_by_julia: dict[str, int]  # by device, whoever else holds it too
    queued: dict[str, int]


def _extent_of(storage: Any) -> Extent:
    start = storage.data_ptr()
    return Extent(str(storage.device), start, start + storage.nbytes())


def _has_memory(storage: Any) -> bool:
    return bool(storage.device.type != "meta" and storage.data_ptr())


def _extents(torch: Any, tensor: Any) -> Iterator[tuple[Extent, int]]:
    """The memory behind `tensor`, and how many bytes of each extent it uses."""
    try:
        if type(tensor) is torch.UntypedStorage:
            if _has_memory(tensor):
                yield _extent_of(tensor), tensor.nbytes()
            return
        if tensor.layout is torch.strided:
            parts = [tensor]
        elif tensor.is_sparse:
            parts = [f(tensor.detach()) for f in (private.sparse_indices, private.sparse_values)]
        else:
            parts = [tensor.detach().values()]
        for part in parts:
            storage = part.untyped_storage()
            if _has_memory(storage):
                yield _extent_of(storage), part.numel() * part.element_size()
    except RuntimeError:  # a wrapper with no memory of its own; what it wraps is found apart
        return


def _holdings_of(torch: Any, found: Found) -> Iterator[Holding]:
    value, owner, path, through_graph, own_bytes = found
    if type(value) is Hold:
        span = Extent("cpu", value.address, value.address + value.nbytes)
        extent = span if value.value is None else _extent_of(value.value)
        yield Holding(extent, owner, path, through_graph, value.nbytes, owner.kind != "queued")
        return
    for extent, own in _extents(torch, value):
        used = own if own_bytes is None else own_bytes
        yield Holding(extent, owner, path, through_graph, used, owner.whole.kind in IN_JULIA)


def _precedence(holding: Holding) -> int:
    """Names go first, then the graphs that they hold, then all that only waits or has no name."""
    kind = holding.owner.kind
    if kind in NAMELESS or kind in ("bridge", "queued"):
        return {"bridge": 3, "queued": 4, "uncollected": 5, "outside": 6}.get(kind, 7)
    return 2 if holding.through_graph else int(kind == "running")


def _holdings(julia: Julia) -> list[Holding]:
    torch = loaded_torch()
    with private.no_torch_functions() if torch else contextlib.nullcontext():
        found = walk_everything(torch, julia) if torch else []
        for hold in julia.holds:
            if hold.address:
                name = UNCOLLECTED if hold.kind == "uncollected" else hold.name
                found.append(Found(hold, Owner((name,), hold.kind, hold.made_at), (name,)))
        return sorted(
            (holding for x in found for holding in _holdings_of(torch, x)), key=_precedence
        )


def _overlapping_groups(extents: Iterable[Extent]) -> Iterator[list[Extent]]:
    group: list[Extent] = []
    reach = ("", 0)
    for extent in sorted(extents):
        if group and (extent.device, extent.start) >= reach:
            yield group
            group = []
        group.append(extent)
        reach = max(reach, (extent.device, extent.stop))
    if group:
        yield group


def _new_bytes(extents: list[Extent]) -> list[int]:
    """For each extent, the bytes that no earlier one covers. Storages may overlap."""
    fresh = [0] * len(extents)
    first_of: dict[Extent, int] = {}
    for index, extent in enumerate(extents):
        first_of.setdefault(extent, index)
    for group in _overlapping_groups(first_of):
        if len(group) == 1:
            fresh[first_of[group[0]]] = group[0].stop - group[0].start
            continue
        cuts = sorted({edge for extent in group for edge in (extent.start, extent.stop)})
        taken = bytearray(len(cuts))
        for extent in sorted(group, key=first_of.__getitem__):
            low, high = (bisect.bisect_left(cuts, edge) for edge in (extent.start, extent.stop))
            while (low := taken.find(0, low, high)) >= 0:
                taken[low] = 1
                fresh[first_of[extent]] += cuts[low + 1] - cuts[low]
    return fresh


def _total_by_device(holdings: list[Holding]) -> dict[str, int]:
    totals: dict[str, int] = collections.defaultdict(int)
    for holding, nbytes in zip(holdings, _new_bytes([c.extent for c in holdings]), strict=True):
        totals[holding.extent.device] += nbytes
    return totals


def take_census(*, with_arrays: bool) -> Census:
    """`with_arrays` counts Julia's own arrays too."""
    holdings = _holdings(Julia(with_arrays=with_arrays))
    accounts: dict[tuple[Any, str], Account] = {}
    first_owner: dict[Extent, Owner] = {}
    for holding, nbytes in zip(holdings, _new_bytes([c.extent for c in holdings]), strict=True):
        owner = holding.owner
        first = first_owner.setdefault(holding.extent, owner)
        # Holds that have one name, and were made at one line, share an account.
        key = (owner.path, owner.made_at) if len(owner.path) == 1 else owner
        device = holding.extent.device
        if nbytes or (key, device) in accounts:
            accounts.setdefault((key, device), Account(owner, device)).charge(holding, nbytes)
        if not holding.through_graph:
            first.note_other(owner)
    return Census(
        [account for account in accounts.values() if account.nbytes],
        _total_by_device([c for c in holdings if c.in_julia]),
        _total_by_device([c for c in holdings if c.owner.kind == "queued"]),
    )
