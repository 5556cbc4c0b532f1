"""Charging each byte of tensor memory to one holder."""

import bisect
import collections
import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pybridge._governor.readings import loaded_torch
from pybridge._report.julia import Hold, Julia
from pybridge._report.owners import IN_JULIA, NAMELESS, Owner, Path
from pybridge._report.roots import UNCOLLECTED, walk_everything
from pybridge._report.walk import Found


class Block(NamedTuple):
    device: str
    start: int
    stop: int


@dataclass
class Claim:
    block: Block
    owner: Owner
    path: Path
    through_graph: bool = False
    own_bytes: int | None = None  # of the tensor, which may be a small view of the block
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

    def charge(self, claim: Claim, nbytes: int) -> None:
        self.nbytes += nbytes
        if claim.through_graph:
            self.graph_bytes += nbytes
        elif claim.own_bytes is not None:  # later views of the same block use some of the rest
            self.base_bytes += nbytes - claim.own_bytes
        before, _ = self.by_path.get(id(claim.path), (0, None))
        self.by_path[id(claim.path)] = before + nbytes, claim.path


class Census(NamedTuple):
    accounts: list[Account]
    held_by_julia: dict[str, int]  # by device, whoever else holds it too
    queued: dict[str, int]


def _block_of(storage: Any) -> Block:
    start = storage.data_ptr()
    return Block(str(storage.device), start, start + storage.nbytes())


def _has_memory(storage: Any) -> bool:
    return bool(storage.device.type != "meta" and storage.data_ptr())


def _blocks(torch: Any, tensor: Any) -> Iterator[tuple[Block, int]]:
    """The memory behind `tensor`, and how many bytes of each block it uses."""
    try:
        if type(tensor) is torch.UntypedStorage:
            if _has_memory(tensor):
                yield _block_of(tensor), tensor.nbytes()
            return
        if tensor.layout is torch.strided:
            parts = [tensor]
        elif tensor.is_sparse:
            parts = [tensor.detach()._indices(), tensor.detach()._values()]
        else:
            parts = [tensor.detach().values()]
        for part in parts:
            storage = part.untyped_storage()
            if _has_memory(storage):
                yield _block_of(storage), part.numel() * part.element_size()
    except RuntimeError:  # a wrapper with no memory of its own; what it wraps is found apart
        return


def _claims_of(torch: Any, found: Found) -> Iterator[Claim]:
    value, owner, path, through_graph, own_bytes = found
    if type(value) is Hold:
        span = Block("cpu", value.address, value.address + value.nbytes)
        block = span if value.value is None else _block_of(value.value)
        yield Claim(block, owner, path, through_graph, value.nbytes, owner.kind != "queued")
        return
    for block, own in _blocks(torch, value):
        used = own if own_bytes is None else own_bytes
        yield Claim(block, owner, path, through_graph, used, owner.whole.kind in IN_JULIA)


def _precedence(claim: Claim) -> int:
    """Names go first, then the graphs that they hold, then all that only waits or has no name."""
    kind = claim.owner.kind
    if kind in NAMELESS or kind in ("bridge", "queued"):
        return {"bridge": 3, "queued": 4, "uncollected": 5, "outside": 6}.get(kind, 7)
    return 2 if claim.through_graph else int(kind == "running")


def _claims(julia: Julia) -> list[Claim]:
    torch = loaded_torch()
    with torch._C.DisableTorchFunction() if torch else contextlib.nullcontext():
        found = walk_everything(torch, julia) if torch else []
        for hold in julia.holds:
            if hold.address:
                name = UNCOLLECTED if hold.kind == "uncollected" else hold.name
                found.append(Found(hold, Owner((name,), hold.kind, hold.made_at), (name,)))
        return sorted((claim for x in found for claim in _claims_of(torch, x)), key=_precedence)


def _overlapping_groups(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    group: list[Block] = []
    reach = ("", 0)
    for block in sorted(blocks):
        if group and (block.device, block.start) >= reach:
            yield group
            group = []
        group.append(block)
        reach = max(reach, (block.device, block.stop))
    if group:
        yield group


def _new_bytes(blocks: list[Block]) -> list[int]:
    """For each block, the bytes that no earlier one covers. Storages may overlap."""
    fresh = [0] * len(blocks)
    first_of: dict[Block, int] = {}
    for index, block in enumerate(blocks):
        first_of.setdefault(block, index)
    for group in _overlapping_groups(first_of):
        if len(group) == 1:
            fresh[first_of[group[0]]] = group[0].stop - group[0].start
            continue
        cuts = sorted({edge for block in group for edge in (block.start, block.stop)})
        taken = bytearray(len(cuts))
        for block in sorted(group, key=first_of.__getitem__):
            low, high = (bisect.bisect_left(cuts, edge) for edge in (block.start, block.stop))
            while (low := taken.find(0, low, high)) >= 0:
                taken[low] = 1
                fresh[first_of[block]] += cuts[low + 1] - cuts[low]
    return fresh


def _total_by_device(claims: list[Claim]) -> dict[str, int]:
    totals: dict[str, int] = collections.defaultdict(int)
    for claim, nbytes in zip(claims, _new_bytes([c.block for c in claims]), strict=True):
        totals[claim.block.device] += nbytes
    return totals


def take_census(*, with_arrays: bool) -> Census:
    """`with_arrays` counts Julia's own arrays too."""
    claims = _claims(Julia(with_arrays=with_arrays))
    accounts: dict[tuple[Any, str], Account] = {}
    first_owner: dict[Block, Owner] = {}
    for claim, nbytes in zip(claims, _new_bytes([c.block for c in claims]), strict=True):
        owner = claim.owner
        first = first_owner.setdefault(claim.block, owner)
        # Holds that have one name, and were made at one line, share an account.
        key = (owner.path, owner.made_at) if len(owner.path) == 1 else owner
        device = claim.block.device
        if nbytes or (key, device) in accounts:
            accounts.setdefault((key, device), Account(owner, device)).charge(claim, nbytes)
        if not claim.through_graph:
            first.note_other(owner)
    return Census(
        [account for account in accounts.values() if account.nbytes],
        _total_by_device([c for c in claims if c.in_julia]),
        _total_by_device([c for c in claims if c.owner.kind == "queued"]),
    )
