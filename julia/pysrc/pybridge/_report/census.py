"""Charging each byte to one owner, and noting who else must let go of it."""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pybridge import _torch_private as private
from pybridge._governor.readings import loaded_torch
from pybridge._report import extents, graph
from pybridge._report.edges import array_class
from pybridge._report.extents import Extent
from pybridge._report.julia import Hold, Julia
from pybridge._report.owners import NAMELESS, UNCOLLECTED, Owner, Path
from pybridge._report.references import OPAQUE, Owners, References
from pybridge._report.roots import walk_everything
from pybridge._report.walk import Found

_LEAST_NODES = 2**16  # bytes; a smaller graph is one step's bookkeeping, and no leak


class Holding(NamedTuple):
    """One way to an extent."""

    found: Found
    extent: Extent
    own_bytes: int  # that it uses, which for a view may be few
    storage: int | None = None  # its identity, if it is torch's
    counts: bool = True  # NumPy's own memory is no tensor's, though it may keep one's alive


@dataclass
class Account:
    """What one owner is charged on one device."""

    owner: Owner
    device: str
    nbytes: int = 0
    graph_bytes: int = 0
    base_bytes: int = 0
    by_path: dict[int, tuple[int, Path]] = field(default_factory=dict)
    by_holders: collections.Counter[Owners] = field(default_factory=collections.Counter)

    def charge(self, found: Found, nbytes: int, holders: Owners) -> None:
        self.nbytes += nbytes
        self.graph_bytes += nbytes * found.through_graph
        before, _ = self.by_path.get(id(found.path), (0, None))
        self.by_path[id(found.path)] = before + nbytes, found.path
        self.by_holders[holders] += nbytes

    def holders(self) -> list[Owner]:
        """All that hold any of it. Those that hold the most are first."""
        shares: collections.Counter[Owner] = collections.Counter()
        for holders, nbytes in self.by_holders.items():
            shares.update(dict.fromkeys(holders, nbytes))
        return sorted(shares, key=lambda owner: (-shares[owner], owner.serial))


class Census(NamedTuple):
    accounts: list[Account]
    references: References
    held_by_julia: dict[str, int]  # by device, whoever else holds it too
    queued: dict[str, int]


def _holdings_of(torch: Any, found: Found) -> Iterator[Holding]:
    value = found.value
    if type(value) is Hold:
        span = Extent("cpu", value.address, value.address + value.nbytes)
        extent = span if value.value is None else extents.of_storage(value.value)
        yield Holding(found, extent, value.nbytes)
    elif issubclass(type(value), array_class()):
        yield Holding(found, extents.of_array(value), 0, counts=False)
    else:
        for storage, own in extents.storages(torch, value):
            used = own if found.own_bytes is None else found.own_bytes
            yield Holding(found, extents.of_storage(storage), used, private.storage_id(storage))


def _precedence(holding: Holding) -> int:
    """Names go first, then the graphs that they hold, then all that only waits or has no name."""
    kind = holding.found.owner.kind
    if kind in NAMELESS or kind in ("bridge", "queued"):
        return {"bridge": 3, "queued": 4, "uncollected": 5, "outside": 6}.get(kind, 7)
    return 2 if holding.found.through_graph else int(kind == "running")


def _survey(julia: Julia, references: References) -> tuple[list[Holding], list[Found]]:
    """The ways to tensors' and arrays' memory, the best named first; and the graphs' nodes."""
    torch = loaded_torch()
    with private.no_torch_functions() if torch else contextlib.nullcontext():
        everything = walk_everything(torch, julia, references) if torch else []
        for hold in julia.holds:
            if hold.address:
                name = UNCOLLECTED if hold.kind == "uncollected" else hold.name
                everything.append(Found(hold, Owner((name,), hold.kind, hold.made_at), (name,)))
                references.add(everything[-1].owner, id(hold))
        node_types = set(filter(graph.is_node, {type(x.value) for x in everything}))
        nodes = [x for x in everything if type(x.value) in node_types]
        others = (x for x in everything if type(x.value) not in node_types)
        return sorted((h for x in others for h in _holdings_of(torch, x)), key=_precedence), nodes


def _total_by_device(holdings: Iterable[Holding]) -> dict[str, int]:
    by_device = collections.defaultdict(list)
    for holding in holdings:
        if holding.counts:
            by_device[holding.extent.device].append(holding.extent)
    return {device: extents.covered(spans) for device, spans in by_device.items()}


def _is_julias(holding: Holding) -> bool:
    value, owner, *_ = holding.found
    return owner.kind != "queued" if type(value) is Hold else owner.in_julia


def _holders_of(block: list[Holding], references: References) -> Owners:
    holders = references.owners_of(id(x.found.value) for x in block)
    if len({x.storage for x in block if x.counts}) == 1:
        return holders
    # A borrower holds its lender from C++, so the lender seems to have a holder of its own.
    return frozenset(x for x in holders if x.kind != "outside" and x is not OPAQUE) or holders


def take_census(*, with_arrays: bool) -> Census:
    """`with_arrays` counts Julia's own arrays too."""
    references = References()
    holdings, nodes = _survey(Julia(with_arrays=with_arrays), references)
    accounts: dict[tuple[Any, str], Account] = {}

    def account_of(owner: Owner, device: str) -> Account:
        # Holds that have one name, and were made at one line, share an account.
        key = ((owner.path, owner.made_at) if len(owner.path) == 1 else owner, device)
        return accounts.get(key) or accounts.setdefault(key, Account(owner, device))

    first_of = extents.blocks(x.extent for x in holdings)
    blocks = collections.defaultdict(list)
    for holding in holdings:
        blocks[first_of[holding.extent]].append(holding)
    for block in blocks.values():
        counted = [x for x in block if x.counts]
        if nbytes := extents.covered(x.extent for x in counted):
            first = counted[0].found
            account = account_of(first.owner, counted[0].extent.device)
            account.charge(first, nbytes, _holders_of(block, references))
            if not first.through_graph:
                used = sum(x.own_bytes for x in counted if x.found.owner.path is first.owner.path)
                account.base_bytes += max(nbytes - used, 0)

    graphs = collections.defaultdict(list)
    for node in nodes:
        graphs[node.owner, references.owners_of([id(node.value)])].append(node)
    for (owner, holders), members in graphs.items():
        sizes = [graph.node_bytes(type(node.value)) for node in members]
        if sum(sizes) >= _LEAST_NODES:
            account = account_of(owner, "cpu")
            for node, nbytes in zip(members, sizes, strict=True):
                account.charge(node, nbytes, holders)

    return Census(
        list(accounts.values()),
        references,
        _total_by_device(filter(_is_julias, holdings)),
        _total_by_device(x for x in holdings if x.found.owner.kind == "queued"),
    )
