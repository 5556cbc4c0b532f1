"""The Python end of `borrow` and `lend`: what the DLPack structures do not say or check."""

import importlib
import sys
from typing import Any, NoReturn

from _pybridge_exceptions import Refusal

NONE_IS_NO_TENSOR = (
    "cannot borrow None. If this is a parameter's .grad, call backward() first; "
    "it stays None for a frozen or unused parameter."
)

# What to export (a capsule or a torch tensor), the storage to hold, whether writes reach the
# original, and the storage's address and size.
Offer = tuple[Any, Any, bool, int, int]


def offer(producer: Any, device: str | None) -> Offer:
    """`device` is the kind, besides the CPU, whose memory Julia can use."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(producer, torch.Tensor):
        return _offer_tensor(torch, producer, device)
    return capsule_of(producer), None, True, 0, 0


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


def _offer_tensor(torch: Any, tensor: Any, device: str | None) -> Offer:
    # torch's C exchange API exports a tensor as it lies, and checks none of this.
    on_host = tensor.is_cpu
    if not on_host and tensor.device.type != device:
        _refuse_device(tensor)
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        _refuse(torch, tensor)
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        _refuse(torch, tensor)
    if tensor.requires_grad:
        tensor = tensor.detach()
    lazy = tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()
    if lazy:
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    try:
        # The export holds the tensor, but `set_` and `.data =` would free this under it.
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
    except RuntimeError:
        _refuse(torch, tensor)
    if on_host and storage.resizable():
        _forbid_resizing(torch, tensor, storage)
        address = storage.data_ptr()
    return tensor, storage, not lazy, address, storage.nbytes()


def _forbid_resizing(torch: Any, tensor: Any, storage: Any) -> None:
    """`resize_` would free the buffer. torch forbids it for good once NumPy has had a view."""
    if tensor.dtype in (torch.bfloat16, torch.complex32):
        tensor = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    try:
        tensor.numpy()
    except TypeError:
        raise Refusal(
            f"Julia has no type for {tensor.dtype} elements. "
            "Convert the tensor first, for example with `.float()`."
        ) from None


def _refuse_device(tensor: Any) -> NoReturn:
    if tensor.is_meta:
        raise Refusal("cannot borrow a meta tensor, which has no data. Make it on the CPU.")
    first = "Run `using CUDA`, pass" if tensor.is_cuda else "Pass"
    raise Refusal(
        f"cannot borrow a tensor on {tensor.device}, because Julia has no package loaded for that "
        f"device. {first} `t.cpu()`, or train through a staged Objective."
    )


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


def torch_names() -> tuple[Any, ...]:
    """What `borrow_torch.jl` needs to make the checks of `_offer_tensor` itself."""
    torch = sys.modules["torch"]
    tensor, storage = torch.Tensor, torch.UntypedStorage
    of_tensor = sys.intern("requires_grad"), tensor.is_neg, tensor.numpy, tensor.untyped_storage
    of_storage = storage.resizable, storage.data_ptr, storage.nbytes
    return tensor, torch.nn.Parameter, *of_tensor, *of_storage


def view_of(
    storage: Any, address: int, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Any:
    """A tensor on `storage` that starts at `address`, or None if no whole offset does."""
    torch = sys.modules["torch"]
    element = getattr(torch, dtype)
    start = address - storage.data_ptr()
    if not 0 <= start < storage.nbytes():
        raise Refusal("this handle's tensor was moved, as by share_memory_(). Borrow it again.")
    offset, remainder = divmod(start, element.itemsize)
    if remainder:
        return None
    return torch.empty(0, dtype=element, device="cpu").set_(storage, offset, shape, strides)


class _Producer:
    """One capsule, in the form that `from_dlpack` takes."""

    def __init__(self, capsule: Any, device: tuple[int, int]) -> None:
        self._capsule = capsule
        self._device = device

    def __dlpack__(self, **_options: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device


def import_capsule(capsule: Any, consumer: str, device: tuple[int, int]) -> Any:
    return _import(consumer).from_dlpack(_Producer(capsule, device))
