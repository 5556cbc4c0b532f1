"""Charging each byte of tensor memory to one holder."""

import bisect
import collections
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pybridge._governor.readings import loaded_torch
from pybridge._report.graph import saved_tensors
from pybridge._report.roots import Hold, julia_holds, walk_everything
from pybridge._report.walk import Owner, Path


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


def _blocks(torch: Any, tensor: Any) -> Iterator[tuple[Block, int]]:
    """The memory behind `tensor`, and how many bytes of each block it uses."""
    try:
        if tensor.layout is torch.strided:
            parts = [tensor]
        elif tensor.is_sparse:
            parts = [tensor.detach()._indices(), tensor.detach()._values()]
        else:
            parts = [tensor.detach().values()]
        for part in parts:
            storage = part.untyped_storage()
            if storage.device.type != "meta" and storage.data_ptr():
                yield _block_of(storage), part.numel() * part.element_size()
    except RuntimeError:  # a wrapper with no memory of its own; what it wraps is found apart
        return


def _handle_claim(hold: Hold) -> Claim:
    owner = Owner((hold.name,), "queued" if hold.queued else "julia", hold.made_at)
    if hold.value is None:
        return Claim(Block("cpu", hold.address, hold.address + hold.nbytes), owner, owner.path)
    return Claim(_block_of(hold.value), owner, owner.path, own_bytes=hold.nbytes)


def _claims(holds: list[Hold]) -> list[Claim]:
    """In order of precedence: names, Julia's handles, their graphs, and then the nameless."""
    handles = [_handle_claim(hold) for hold in holds if hold.address]
    torch = loaded_torch()
    if torch is None:
        return handles
    named: list[Claim] = []
    nameless: list[Claim] = []
    in_graphs: list[Claim] = []
    seen_nodes: dict[int, Any] = {}
    with torch._C.DisableTorchFunction():
        for tensor, owner, path in walk_everything(torch, holds):
            has_name = owner.kind not in ("outside", "garbage")
            for block, own in _blocks(torch, tensor):
                (named if has_name else nameless).append(Claim(block, owner, path, own_bytes=own))
            # A view holds its base, whose graph is not the view's own if it was made under no_grad.
            for node in (tensor.grad_fn, getattr(tensor._base, "grad_fn", None)):
                for saved in saved_tensors(node, seen_nodes) if node is not None else ():
                    if isinstance(saved, torch.Tensor):
                        claims = (Claim(b, owner, path, True) for b, _ in _blocks(torch, saved))
                        (in_graphs if has_name else nameless).extend(claims)
    return [*named, *handles, *in_graphs, *nameless]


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


def take_census() -> Census:
    claims = _claims(julia_holds())
    accounts: dict[tuple[Any, str], Account] = {}
    first_owner: dict[Block, Owner] = {}
    for claim, nbytes in zip(claims, _new_bytes([c.block for c in claims]), strict=True):
        owner = claim.owner
        first = first_owner.setdefault(claim.block, owner)
        # Julia's nameless holds are many and alike, so those made at one line share an account.
        key = (owner.path, owner.made_at) if owner.kind in ("julia", "queued") else owner
        device = claim.block.device
        if nbytes or (key, device) in accounts:
            accounts.setdefault((key, device), Account(owner, device)).charge(claim, nbytes)
        if not claim.through_graph and owner.kind not in ("outside", "garbage"):
            first.note_other(owner)
    return Census(
        [account for account in accounts.values() if account.nbytes],
        _total_by_device([c for c in claims if c.owner.kind == "julia"]),
        _total_by_device([c for c in claims if c.owner.kind == "queued"]),
    )
