"""The tensors under Julia's `TorchArray`s, and the operations on them that are not elementwise."""

import functools
import itertools
from typing import Any

import torch

from pybridge import _torch_private as private
from pybridge._exchange.tensors import unguarded
from pybridge._kernels import shards
from pybridge._kernels.bundles import Bundle
from pybridge._kernels.compact import Compact
from pybridge._memory.moving import check_memory, is_dense

_bundles = itertools.count()


@functools.cache
def _keeps_bytes_elsewhere(device: torch.device) -> bool:
    """As does a device that is written in Python. The meta device has none."""
    return not torch.empty(1, device=device).untyped_storage().data_ptr()


def _address(tensor: torch.Tensor) -> int:
    """Of its storage. Julia only compares these, so a device that has none gets made-up ones."""
    storage = tensor.untyped_storage()
    address = storage.data_ptr()
    is_made_up = not address and _keeps_bytes_elsewhere(tensor.device)
    return (private.storage_id(storage) << 16) % 2**62 if is_made_up else address


def outline(tensor: Any) -> tuple[Any, ...]:
    """What `from_outline` in `torch_array.jl` takes."""
    if type(tensor) is Compact:
        return _outline_of_compact(tensor)
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(
            f"a TorchArray wraps a torch tensor, not a {type(tensor).__name__}. "
            "Convert it with torch.as_tensor. A .grad is None until backward has reached it."
        )
    tensor = unguarded(tensor)
    weights = getattr(tensor, "_pybridge_weights", None)
    local, sharding = shards.local_part(tensor) if shards.is_dtensor(tensor) else (tensor, 0)
    if not is_dense(local) or local.is_quantized or local.is_conj() or local.is_neg():
        raise ValueError(
            "a TorchArray wraps an ordinary dense tensor. Make this one so, with to_dense(), "
            "dequantize(), resolve_conj() or resolve_neg()."
        )
    # Detached, so that it holds no graph, and `p.data = ...` cannot change it.
    local = local if weights else local.detach()
    if not _keeps_bytes_elsewhere(local.device):
        check_memory(local, "this tensor")
    strides = torch.empty(tensor.shape, device="meta").stride() if sharding else local.stride()
    held = sharding and local.numel()
    form = _form(local.dtype, local.device, sharding, held, tensor.shape, strides)
    return f"{form} watched" if weights else form, local, _address(local), local.storage_offset()


def _outline_of_compact(whole: Compact) -> tuple[Any, ...]:
    _, main, address, offset = outline(whole.main)
    shape, is_sharded = whole.main.shape, shards.is_dtensor(whole.main)
    sharding = shards.local_part(whole.main)[1] if is_sharded else 0
    held, strides = sharding and main.numel(), torch.empty(shape, device="meta").stride()
    form = _form(main.dtype, main.device, sharding, held, shape, strides, True)
    local = Compact(main, shards.own_part(whole.extra), whole.threshold)
    return form, local, address + offset * main.itemsize, 0


def outline_of_all(bundle: Bundle) -> tuple[Any, ...]:
    """As one long array, with as many axes as the first.

    Its address is made up, so that it overlaps nothing.
    """
    is_compact = type(bundle.members[0]) is Compact
    first = bundle.members[0].main if is_compact else bundle.members[0]
    length, ones = sum(bundle.lengths), first.ndim - 1
    layout = (*[1] * ones, length), (*[length] * ones, 1)
    form = _form(first.dtype, first.device, 0, 0, *layout, is_compact)
    return form, bundle, 2**62 + (next(_bundles) % 2**20 << 41), 0


@functools.lru_cache(maxsize=4096)
def _form(
    dtype: torch.dtype,
    device: torch.device,
    sharding: int,
    held: int,
    shape: Any,
    strides: Any,
    is_compact: bool = False,
) -> str:
    name = "compact" if is_compact else str(dtype).removeprefix("torch.")
    return " ".join(map(str, (name, device, dtype.itemsize, sharding, held, *shape, *strides)))


def new_storage(device: str, dtype: str, length: int, initial: Any) -> tuple[torch.Tensor, int]:
    with torch.inference_mode(False):  # or it could not be written outside that mode
        tensor = torch.empty(length, dtype=getattr(torch, dtype), device=device)
        return tensor if initial is None else tensor.fill_(initial), _address(tensor)


def tensor_of(
    storage: torch.Tensor,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    offset: int,
    number: int,
) -> torch.Tensor:
    if number:
        return shards.assembled(storage, offset, number)
    return storage.as_strided(shape, strides, offset).detach()


def on_host(tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    whole = shards.gathered_whole(tensor)
    return whole.to("cpu", getattr(torch, dtype))


def copy_into(target: torch.Tensor, source: torch.Tensor) -> None:
    if shards.is_dtensor(target):
        target.copy_(shards.placed_like(source.reshape(target.shape), target))
        return
    # On the CPU, Julia's array may be a handle on the same memory.
    may_overlap = target.is_cpu and source.is_cpu and not source.untyped_storage().resizable()
    is_borrowed = may_overlap and not target.untyped_storage().resizable()
    target.copy_(source.clone() if is_borrowed else source)


def _grid(indices: list[torch.Tensor], device: torch.device) -> tuple[torch.Tensor, ...]:
    """Every combination of Julia's indices, which count from 1 and are in its order of axes."""
    return torch.meshgrid([(x - 1).to(device) for x in reversed(indices)], indexing="ij")


def take_into(target: torch.Tensor, source: torch.Tensor, indices: list[torch.Tensor]) -> None:
    target.copy_(source[_grid(indices, source.device)].reshape(target.shape))


def put_into(target: torch.Tensor, source: torch.Tensor, indices: list[torch.Tensor]) -> None:
    grid = _grid(indices, target.device)
    target[grid] = source.reshape(grid[0].shape)


def draw_into(target: torch.Tensor, method: str, seed: int) -> None:
    generator = None if target.is_meta else torch.Generator(target.device).manual_seed(seed)
    getattr(target, method)(generator=generator)


def reduce_into(target: torch.Tensor, source: torch.Tensor, name: str, axes: list[int]) -> None:
    if name in ("sum", "prod") and source.dtype in (torch.float16, torch.bfloat16):
        source = source.float()
    for axis in axes:
        source = getattr(torch, name)(source, axis, keepdim=True)
    target.copy_(source)


def multiply_into(
    target: torch.Tensor, a: torch.Tensor, b: torch.Tensor, alpha: Any, beta: Any, dtype: str
) -> None:
    """Julia's `mul!`. The axes are reversed, so the factors change places."""
    rows, a, b = ((x if x.ndim == 2 else x[None]).to(getattr(torch, dtype)) for x in (target, a, b))
    rows.addmm_(b, a, alpha=alpha, beta=beta)
    if rows.dtype != target.dtype:
        target.copy_(rows.view(target.shape))
