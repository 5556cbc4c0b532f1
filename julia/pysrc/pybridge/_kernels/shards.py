"""DTensors, of which each rank computes on its own part."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Sharding(NamedTuple):
    mesh: Any
    placements: tuple[Any, ...]
    shape: torch.Size
    local_shape: torch.Size


_known: list[Sharding] = []  # Julia names one by its place here, from 1


def is_dtensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _split_axes(mesh: Any, placements: tuple[Any, ...]) -> list[int]:
    return [i for i, how in enumerate(placements) if mesh.size(i) > 1 and not how.is_replicate()]


def local_part(tensor: Any) -> tuple[torch.Tensor, int]:
    """This rank's part, and the number of its sharding, or 0 if that is all of it."""
    mesh, placements, local = tensor.device_mesh, tensor.placements, tensor.detach().to_local()
    if not _split_axes(mesh, placements):
        return local, 0
    if any(how.is_partial() for how in placements) or not local.is_contiguous():
        raise ValueError(
            "this DTensor is a partial sum, or its shard is not contiguous. "
            "Call redistribute() or contiguous() on it first."
        )
    sharding = Sharding(mesh, placements, tensor.shape, local.shape)
    # Not by equality: a mesh equals one of a process group that has since been destroyed.
    for number, known in enumerate(_known, 1):
        if known.mesh is mesh and known[1:] == sharding[1:]:
            return local, number
    _known.append(sharding)
    return local, len(_known)


def own_part(tensor: Any) -> torch.Tensor:
    part: torch.Tensor = (tensor.to_local() if is_dtensor(tensor) else tensor).detach()
    return part


def gathered_whole(tensor: Any) -> torch.Tensor:
    whole: torch.Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return whole


def is_split_by_rows(tensor: Any) -> bool:
    """Whether each rank's part of this DTensor is made of whole rows, of more than one element."""
    by_rows = all(how.is_replicate() or how.is_shard(0) for how in tensor.placements)
    return bool(by_rows and tensor.numel() > tensor.shape[0])


def sharded_like(local: torch.Tensor, other: Any, shape: Any) -> torch.Tensor:
    """A tensor of `shape`, of which this rank has the same rows as of `other`."""
    if not is_dtensor(other):
        return local
    return _from_local(local, other.device_mesh, other.placements, torch.Size(shape))


def viewed(tensor: Any, view: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """A view that keeps the rows. DTensor's own might be on another mesh that equals this one."""
    if not is_dtensor(tensor):
        return view(tensor)
    shape = view(torch.empty(tensor.shape, device="meta")).shape
    return sharded_like(view(own_part(tensor)), tensor, shape)


def assembled(flat: torch.Tensor, offset: int, number: int) -> torch.Tensor:
    """The DTensor whose part on this rank starts at `offset` of the storage of `flat`."""
    mesh, placements, shape, local_shape = _known[number - 1]
    local = flat.as_strided((local_shape.numel(),), (1,), offset).view(local_shape)
    return _from_local(local, mesh, placements, shape)


def _from_local(local: torch.Tensor, mesh: Any, placements: Any, shape: torch.Size) -> torch.Tensor:
    from torch.distributed.tensor import DTensor

    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=shape, stride=stride)


def placed_like(tensor: Any, parameter: Any, *, by_rows: bool = False) -> Any:
    """`tensor`, sharded as `parameter` is if it has that shape or goes `by_rows`, or else whole."""
    if not is_dtensor(parameter) or not (by_rows or tensor.shape == parameter.shape):
        return gathered_whole(tensor).to(parameter.device)
    mesh, placements = parameter.device_mesh, parameter.placements
    if is_dtensor(tensor) and tensor.device_mesh is not mesh:
        tensor = tensor.full_tensor()
    if not is_dtensor(tensor):
        from torch.distributed.tensor import Replicate

        whole = tensor.to(parameter.device).contiguous()
        tensor = _from_local(whole, mesh, [Replicate()] * mesh.ndim, tensor.shape)
    if tensor.placements != placements:
        tensor = tensor.redistribute(mesh, placements)
    local = tensor.to_local()
    if local.device == parameter.device and local.is_contiguous():
        return tensor
    return _from_local(local.to(parameter.device).contiguous(), mesh, placements, tensor.shape)


def gathered(partial: torch.Tensor, number: int) -> torch.Tensor:
    """Each rank's `partial` result, stacked."""
    mesh, placements, *_ = _known[number - 1]
    rows = partial[None]
    for axis in _split_axes(mesh, placements):
        parts = [torch.empty_like(rows) for _ in range(mesh.size(axis))]
        torch.distributed.all_gather(parts, rows, group=mesh.get_group(axis))
        rows = torch.cat(parts)
    return rows
