"""Moving parameters to other memory, and the tensors that alias them."""

import collections
import gc
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from pybridge._memory.pages import page_out

# The devices on which a storage's pointer names a buffer, and is not the address of its memory.
_OPAQUE = {"mps"}


def has_addresses(tensor: torch.Tensor) -> bool:
    """If not, its pointer means something only beside others into the same storage."""
    return tensor.device.type not in _OPAQUE


def is_dense(tensor: torch.Tensor) -> bool:
    ordinary = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return ordinary and tensor.layout is torch.strided and not tensor.is_nested


def reach(tensor: torch.Tensor) -> int:
    """The number of bytes from the first element of `tensor` to the end of its last."""
    if not tensor.numel():
        return 0
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def lies_within(tensor: torch.Tensor, outer: torch.Tensor) -> bool:
    """Whether `outer` spans all of `tensor`, which is on the same storage."""
    return 0 <= tensor.data_ptr() - outer.data_ptr() <= reach(outer) - reach(tensor)


def has_its_memory(tensor: torch.Tensor) -> bool:
    """False once its storage has been freed or shrunk. torch would crash on a read of it."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    return not tensor.numel() or start + reach(tensor) <= tensor.untyped_storage().nbytes()


def check_memory(tensor: torch.Tensor, what: str) -> None:
    if not has_its_memory(tensor):
        raise ValueError(
            f"the storage of {what} has been freed, as offloading does. Load it back first."
        )


def is_held_once(tensor: torch.Tensor) -> bool:
    """Whether it is known that no view, graph or export holds `tensor`, but only Python."""
    count = getattr(tensor, "_use_count", None)
    return count is not None and count() == 1


def _live_tensors() -> Iterator[torch.Tensor]:
    """It takes tens of milliseconds, so callers first make sure that there is one to find."""
    plain = (torch.Tensor, torch.nn.Parameter)
    return (x for x in gc.get_objects() if type(x) in plain)


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    try:
        return tensor.untyped_storage() if is_dense(tensor) else None
    except RuntimeError:  # it is being traced, or is inside vmap
        return None


def _repoint(tensor: torch.Tensor, storage: torch.UntypedStorage, shift: int = 0) -> None:
    offset = int(tensor.storage_offset()) + shift // tensor.element_size()
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    tensor.data = empty.set_(storage, offset, tensor.shape, tensor.stride())


def followers_of(
    parameters: Sequence[torch.Tensor], aliases: Iterable[torch.Tensor] = ()
) -> dict[int, list[torch.Tensor]]:
    """What must move with each parameter, by its id: its views, and any of `aliases` within it."""
    found: dict[int, dict[int, torch.Tensor]] = collections.defaultdict(dict)
    # A view holds its base, so a parameter that only Python holds has none.
    if not all(map(is_held_once, parameters)):
        for tensor in _live_tensors():
            found[id(tensor._base)][id(tensor)] = tensor
    by_storage: dict[int, dict[int, torch.Tensor]] = collections.defaultdict(dict)
    for tensor in aliases:
        by_storage[id(storage_of(tensor))][id(tensor)] = tensor
    followers = {}
    for p in parameters:
        near = found[id(p)] | by_storage[id(p.untyped_storage())]
        followers[id(p)] = [
            tensor
            for tensor in near.values()
            if tensor is not p
            and storage_of(tensor) is p.untyped_storage()
            and lies_within(tensor, p)
        ]
    return followers


def move(parameter: torch.Tensor, copy: torch.Tensor, followers: Iterable[torch.Tensor]) -> None:
    """Make `parameter` use the memory of `copy`, which has its values."""
    shift = int(copy.storage_offset() - parameter.storage_offset()) * parameter.element_size()
    if reach(copy) == reach(parameter):  # or its gaps were closed, and no view of it would fit
        for tensor in followers:
            _repoint(tensor, copy.untyped_storage(), shift)
    page_out(parameter)
    parameter.data = copy


def is_misaligned(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() % tensor.dtype.to_real().itemsize != 0


def align(parameters: Iterable[torch.Tensor]) -> None:
    """Move those that lie off their elements' alignment, as in a mapped file, to torch's memory."""
    odd = [p for p in parameters if p.is_cpu and is_dense(p) and is_misaligned(p)]
    followers, sharing = followers_of(odd), collections.defaultdict(list)
    for parameter in odd:
        sharing[id(parameter.untyped_storage())].append(parameter)
    for tied in sharing.values():
        storage = tied[0].untyped_storage().clone()
        for parameter in tied:
            page_out(parameter)
            for tensor in (*followers[id(parameter)], parameter):
                _repoint(tensor, storage)


def evict(storages: Sequence[torch.UntypedStorage], spares: Callable[[torch.Tensor], bool]) -> None:
    """Give the tensors on `storages` a copy, so that a write to the old memory leaves them be."""
    if not storages:
        return
    wanted = {id(storage) for storage in storages}
    copies: dict[int, torch.UntypedStorage] = {}
    for tensor in _live_tensors():
        storage = storage_of(tensor)
        if storage is not None and id(storage) in wanted and not spares(tensor):
            if id(storage) not in copies:
                copies[id(storage)] = storage.clone()
                # NumPy and DLPack keep a bare pointer, and trust the tensor to hold its memory.
                vars(copies[id(storage)])["_pybridge_former"] = storage
            _repoint(tensor, copies[id(storage)])
