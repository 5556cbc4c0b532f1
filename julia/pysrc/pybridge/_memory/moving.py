"""Moving tensors to other memory, along with the tensors that alias them."""

import collections
import gc
import weakref
from collections.abc import Iterable, Sequence

import torch

from pybridge import _torch_private as private
from pybridge._exchange.tensors import may_have_more
from pybridge._memory.pages import page_out


def is_dense(tensor: torch.Tensor) -> bool:
    ordinary = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return ordinary and tensor.layout is torch.strided and not tensor.is_nested


def reach(tensor: torch.Tensor) -> int:
    """The number of bytes from the first element of `tensor` to the end of its last."""
    if tensor.is_contiguous():  # as an empty one always is
        return tensor.nbytes
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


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
    return private.tensor_users is not None and private.tensor_users(tensor) == 1


def tensors_on(storages: Iterable[torch.UntypedStorage]) -> dict[int, list[torch.Tensor]]:
    """By the id of each storage, the tensors on it. The search takes tens of milliseconds."""
    wanted, plain = set(map(id, storages)), (torch.Tensor, torch.nn.Parameter)
    found = collections.defaultdict(list)
    for tensor in (x for x in gc.get_objects() if type(x) in plain) if wanted else ():
        try:
            if is_dense(tensor) and id(tensor.untyped_storage()) in wanted:
                found[id(tensor.untyped_storage())].append(tensor)
        except RuntimeError:  # it is being traced, or is inside vmap
            continue
    return found


def aliases_of(tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    """For each, the other tensors that lie within it: its views, its `.data`, a `state_dict()`."""
    sharing = collections.Counter(tensor.untyped_storage() for tensor in tensors)
    found = tensors_on(storage for storage, n in sharing.items() if may_have_more(storage, n))
    return [
        [
            other
            for other in found[id(tensor.untyped_storage())]
            if other is not tensor
            and 0 <= other.data_ptr() - tensor.data_ptr() <= reach(tensor) - reach(other)
        ]
        for tensor in tensors
    ]


def may_be_exported(tensor: torch.Tensor) -> bool:
    """NumPy and Julia each hold a detached tensor, and make its storage non-resizable."""
    return private.base(tensor) is None and not tensor.untyped_storage().resizable()


def repoint(tensors: Iterable[torch.Tensor], storage: torch.UntypedStorage, shift: int = 0) -> None:
    """Put them on `storage`, `shift` bytes further in than they were on their own."""
    for tensor in tensors:
        if may_be_exported(tensor):
            # NumPy keeps a bare pointer, and trusts this tensor to hold the memory.
            weakref.finalize(tensor, id, tensor.untyped_storage())
        offset = int(tensor.storage_offset()) + shift // tensor.element_size()
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        tensor.data = empty.set_(storage, offset, tensor.shape, tensor.stride())


def move(tensor: torch.Tensor, copy: torch.Tensor, aliases: Iterable[torch.Tensor]) -> None:
    """Make `tensor` and its `aliases` use the memory of `copy`, which has its values."""
    shift = int(copy.storage_offset() - tensor.storage_offset()) * tensor.element_size()
    if reach(copy) == reach(tensor):  # or its gaps were closed, and no view of it would fit
        repoint(aliases, copy.untyped_storage(), shift)
    page_out(tensor)
    tensor.data = copy


def is_misaligned(tensor: torch.Tensor) -> bool:
    """Whether it lies off its elements' alignment, as it may in a mapped file."""
    is_plain = tensor.is_cpu and is_dense(tensor)
    return is_plain and tensor.data_ptr() % tensor.dtype.to_real().itemsize != 0


def align(parameters: Iterable[torch.Tensor]) -> None:
    """Move the misaligned ones to torch's own memory."""
    odd = list(filter(is_misaligned, parameters))
    for parameter, aliases in zip(odd, aliases_of(odd), strict=True):
        if is_misaligned(parameter):  # or it has moved as an alias of an earlier one
            move(parameter, parameter.detach().clone(), aliases)
