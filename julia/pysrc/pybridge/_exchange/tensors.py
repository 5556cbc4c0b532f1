"""The Python end of `borrow` and `lend`: what the DLPack structures do not say or check."""

import ctypes
import functools
import importlib
import os
import sys
from typing import Any, NoReturn

from pybridge import _gate
from pybridge import _torch_private as private
from pybridge._exchange.exceptions import Refusal, refuse_masked

NONE_IS_NO_TENSOR = (
    "cannot borrow None. If this is a parameter's .grad, call backward() first; "
    "it stays None for a frozen or unused parameter."
)

_DTYPES = {
    "bool",
    "bfloat16",
    *(f"{family}{bits}" for family in ("int", "uint") for bits in (8, 16, 32, 64)),
    *(name for bits in (16, 32, 64) for name in (f"float{bits}", f"complex{2 * bits}")),
}

# What to export (a capsule or a torch tensor), the storage to hold, whether writes reach the
# original, the storage's address and size, and for an Objective's vector whether that is a copy.
Offer = tuple[Any, Any, bool, int, int, bool | None]


def offer(producer: Any, device: str | None) -> Offer | None:
    """`device` is the kind, besides the CPU, whose memory Julia can use. Others give None."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(producer, torch.Tensor):
        return _offer_tensor(torch, unguarded(producer), device)
    numpy = sys.modules.get("numpy")
    refuse_masked(producer)
    if numpy is not None and isinstance(producer, numpy.ndarray) and not producer.flags.writeable:
        # Before 2.1, NumPy exports nothing that is read-only.
        return capsule_of(_with_access(producer, writable=True)), None, False, 0, 0, None
    return capsule_of(producer), None, True, 0, 0, None


def unguarded(tensor: Any) -> Any:
    """An Objective's vector as a plain tensor, whose hooks Julia then calls itself."""
    return tensor.unguarded() if hasattr(type(tensor), "unguarded") else tensor


class _Interface:
    def __init__(self, array: Any, writable: bool) -> None:
        self._array = array
        interface = array.__array_interface__
        self.__array_interface__ = interface | {"data": (interface["data"][0], not writable)}


def _with_access(array: Any, *, writable: bool) -> Any:
    return sys.modules["numpy"].asarray(_Interface(array, writable))


def capsule_of(producer: Any) -> Any:
    if producer is None:
        raise Refusal(NONE_IS_NO_TENSOR)
    name = type(producer).__name__
    if name == "PyCapsule":
        return producer
    if not hasattr(producer, "__dlpack__"):
        raise Refusal(
            f"cannot borrow a Python {name}, which is not a tensor: it has no __dlpack__. "
            "Pass a torch tensor or a NumPy array."
        )
    try:
        try:
            capsule = producer.__dlpack__(max_version=(1, 3))
        except TypeError:  # a producer from before DLPack 1.0
            capsule = producer.__dlpack__()
    except BufferError as error:
        raise Refusal(
            f"cannot borrow this {name} of {getattr(producer, 'dtype', 'unknown type')}: {error} "
            "Convert it to a plain numeric array first."
        ) from None
    if type(capsule).__name__ != "PyCapsule":
        raise Refusal(
            f"{name}.__dlpack__ returned a {type(capsule).__name__}, not a capsule. "
            "Convert it to a torch tensor or a NumPy array first."
        )
    return capsule


def _offer_tensor(torch: Any, tensor: Any, device: str | None) -> Offer | None:
    # torch's C exchange API exports a tensor as it lies, and checks none of this.
    on_host = tensor.is_cpu
    if tensor.is_meta:
        raise Refusal("cannot borrow a meta tensor, which has no data. Make it on the CPU.")
    if not on_host and tensor.device.type != device:
        return None
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        _refuse(torch, tensor)
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        _refuse(torch, tensor)
    if str(tensor.dtype).removeprefix("torch.") not in _DTYPES:
        raise Refusal(
            f"Julia has no type for {tensor.dtype} elements. "
            "Convert the tensor first, for example with `.float()`."
        )
    weights = getattr(tensor, "_pybridge_weights", None)
    if tensor.requires_grad:
        tensor = tensor.detach()
    try:
        copied = _needs_copy(tensor)
        if copied:
            empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            tensor = empty.copy_(tensor)
        # The export holds the tensor, but `set_` and `.data =` would free this under it.
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
    except RuntimeError as error:
        if "memory" in str(error):  # too little for the copy
            raise
        _refuse(torch, tensor)
    if not on_host:
        from pybridge._exchange.streams import note_borrow  # which imports torch

        note_borrow(tensor)
    elif storage.resizable():
        forbid_resizing(storage)
        address = storage.data_ptr()
    return tensor, storage, not copied, address, storage.nbytes(), weights and weights.is_copy


def _needs_copy(tensor: Any) -> bool:
    """Whether its values are not those in its memory, or lie where Julia cannot read them."""
    if (
        tensor.is_conj()
        or tensor.is_neg()
        or (private.is_zero_tensor and private.is_zero_tensor(tensor))
    ):
        return True
    # A mapped file, as from `from_pretrained`, may put a tensor at any byte.
    return bool(tensor.data_ptr() % (tensor.element_size() // (1 + tensor.is_complex())))


def forbid_resizing(storage: Any) -> None:
    """`resize_` would free the buffer. torch forbids it for good once NumPy has had a view."""
    torch = sys.modules["torch"]
    torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


def _refuse(torch: Any, tensor: Any) -> NoReturn:
    if tensor.is_nested:
        kind, cure = "a nested tensor", "Borrow the parts that `t.unbind()` gives"
    elif tensor.is_quantized:
        kind, cure = f"a quantized tensor ({tensor.dtype})", "Borrow `t.dequantize()`"
    elif tensor.layout is not torch.strided:
        kind, cure = f"a tensor with layout {tensor.layout}", "Borrow `t.to_dense()`"
    else:
        kind = f"a {type(tensor).__name__} that has no memory of its own"
        cure = "Borrow the plain tensor that it wraps, outside vmap and tracing"
    raise Refusal(f"cannot borrow {kind}. {cure}.") from None


def _import(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise Refusal(f"{error}. Install {name} for {sys.executable}.") from None


def torch_exchange_api() -> Any:
    return getattr(_import("torch").Tensor, "__dlpack_c_exchange_api__", None)


def _announced(move: Any, borrowed: ctypes.c_ssize_t) -> Any:
    """`move` frees a storage's memory, even if it cannot be resized, and nothing can hold that."""
    process = os.getpid()  # A forked child has no Julia that could read the freed memory.

    @functools.wraps(move)
    def announced(storage: Any, *args: Any, **kwargs: Any) -> Any:
        may_be_borrowed = not storage.resizable() and not storage.is_shared()
        cannot_ask = not _gate.is_connected() and os.getpid() == process
        if may_be_borrowed and cannot_ask and borrowed.value:
            raise RuntimeError(
                "this tensor cannot move to shared memory while Julia has handles, since without "
                "pybridge's Python packages they cannot be released for you. Release them all "
                "first, or share a clone() of it."
            )
        if may_be_borrowed and _gate.can_enter() and not _gate.request("end_borrows_of", storage):
            raise RuntimeError(
                "this tensor cannot move to shared memory while a nogil call, or a NumPy array "
                "that Julia lent, uses it. Share a clone() of it."
            )
        return move(storage, *args, **kwargs)

    return announced


def torch_names(count_address: int) -> tuple[Any, ...]:
    """What `borrow_torch.jl` needs to make the checks of `_offer_tensor` itself.

    The address is that of Julia's count of borrowed tensors.
    """
    borrowed = ctypes.c_ssize_t.from_address(count_address)
    torch = sys.modules["torch"]
    tensor, storage = torch.Tensor, torch.UntypedStorage
    for name in private.STORAGE_MOVES:
        setattr(storage, name, _announced(getattr(storage, name), borrowed))
    of_tensor = tensor.is_neg, tensor.detach, tensor.numpy, tensor.untyped_storage
    of_storage = storage.resizable, storage.data_ptr, storage.nbytes
    return tensor, torch.nn.Parameter, sys.intern("requires_grad"), *of_tensor, *of_storage


def note_write(tensor: Any) -> None:
    """So that a graph which saved `tensor` raises an error, as after a write by torch."""
    sys.modules["torch"].autograd.graph.increment_version(tensor)


def may_have_more(storage: Any, known: int) -> bool:
    """False if torch can tell that no more than `known` tensors are on `storage`."""
    users = private.storage_users
    return users is None or users(private.storage_id(storage)) - 1 > known


def may_be_saved(tensor: Any) -> bool:
    """Whether more than Python and one borrow hold `tensor` or its memory, as a graph would."""
    users = private.tensor_users
    return may_have_more(tensor.untyped_storage(), 1) or users is None or users(tensor) > 2


def has_graph(value: Any) -> bool:
    return getattr(value, "requires_grad", None) is True


def view_of(storage: Any, source: Any, address: int, dtype: str, shape: Any, strides: Any) -> Any:
    """A tensor on `storage` that starts at `address`, or None if no whole offset does."""
    torch = sys.modules["torch"]
    element = getattr(torch, dtype)
    start = address - storage.data_ptr()
    if not 0 <= start < storage.nbytes():
        raise Refusal("this handle's tensor was moved, as by share_memory_(). Borrow it again.")
    offset, remainder = divmod(start, element.itemsize)
    if remainder:
        return None
    if (
        source.dtype == element
        and source.untyped_storage() is storage
        and not source.is_inference()
    ):
        return source.as_strided(shape, strides, offset).detach()  # with the same version counter
    return torch.empty(0, dtype=element, device="cpu").set_(storage, offset, shape, strides)


def with_graph(view: Any, reference: Any, is_whole: bool) -> Any:
    """`view`, of a tensor that requires a gradient, as autograd would have made it."""
    origin = reference()
    if origin is None:
        return view.requires_grad_(view.is_floating_point() or view.is_complex())
    if view.dtype != origin.dtype:
        return view
    if view.untyped_storage() is not origin.untyped_storage():  # it is empty, or had to be copied
        return origin if is_whole and view.shape == origin.shape else view.requires_grad_()
    if view.is_set_to(origin):
        return origin
    return origin.as_strided(view.shape, view.stride(), view.storage_offset())


class _Producer:
    """One capsule, in the form that `from_dlpack` takes."""

    def __init__(self, capsule: Any, device: tuple[int, int]) -> None:
        self._capsule = capsule
        self._device = device

    def __dlpack__(self, **_options: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device


@functools.cache
def takes_versioned(consumer: str) -> bool:
    """Whether it knows DLPack 1.0, which each library learnt to give and to take at once."""
    module = _import(consumer)
    try:
        module.zeros(1, device="cpu").__dlpack__(max_version=(1, 0))
    except TypeError:
        return False
    return True


def import_capsule(capsule: Any, consumer: str, device: tuple[int, int], writable: bool) -> Any:
    array = _import(consumer).from_dlpack(_Producer(capsule, device))
    # Older NumPy makes every import read-only.
    if consumer == "numpy" and writable and array is not None and not array.flags.writeable:
        return _with_access(array, writable=True)
    return array
