"""What `.grad` holds between an `in_backward` optimiser's backward pass and its `step()`.

The gradient has been used and freed. With None there, a loop that clips, unscales or masks would
find nothing to do, and train wrongly in silence. So a marker stands in, which holds no memory. It
knows its norm, which loops log. It may be zeroed, or scaled by 1. All else is an error.
"""

import dataclasses
import math
from typing import Any, Self

import torch

from pybridge import _torch_private as private
from pybridge._kernels.shards import is_dtensor
from pybridge._memory.trees import leaves, map_tensors

aten = torch.ops.aten

_NORMS = {aten.linalg_vector_norm, aten.norm, private.aten_norm_each}
_SCALINGS = {aten.mul_, aten.div_, private.aten_mul_each, private.aten_div_each}
_ZEROINGS = {aten.zero_, private.aten_zero_each}
_MOVES = {aten.detach, aten.alias, private.aten_to_copy}

_CLIPPING = (
    "Turn clipping off (max_grad_norm=0 for Hugging Face's Trainer, gradient_clip_val=None for "
    "Lightning) and clip each tensor in the rule, or leave out in_backward."
)


def refusal(what: str, cure: str) -> RuntimeError:
    return RuntimeError(
        f"with in_backward=True, backward has already updated the weights, so {what}. {cure} "
        "That update stands: start again from saved weights."
    )


@dataclasses.dataclass
class Record:
    """What is left of a gradient. A marker shares it with its `.data`, and with its `.to(...)`."""

    norm: torch.Tensor
    is_zeroed: bool = False

    @classmethod
    def of(cls, gradient: torch.Tensor) -> Self:
        values = gradient.coalesce().values() if gradient.is_sparse else gradient.to_dense()
        return cls(torch.linalg.vector_norm(values))


class Spent(torch.Tensor):
    record: Record

    __torch_function__ = private.plain_torch_function

    @staticmethod
    def __new__(cls, like: torch.Tensor, record: Record, **changes: Any) -> "Spent":
        """`changes` may have another dtype or device."""
        dtype, device = changes.get("dtype") or like.dtype, changes.get("device") or like.device
        marker: Spent = private.make_wrapper_subclass(
            cls, like.shape, strides=[0] * like.ndim, dtype=dtype, device=device
        )
        marker.record = record
        return marker

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<a gradient of shape {list(self.shape)} that in_backward has used and freed>"

    def __deepcopy__(self, memo: Any) -> None:
        return None

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        op, first, kwargs = func.overloadpacket, args[0], kwargs or {}
        members = first if isinstance(first, list) else [first]
        others = leaves(args[1:])
        if op in _MOVES:
            return Spent(first, first.record, **kwargs)
        if op is private.aten_is_alike:  # which `model.to` asks on some devices
            return type(first) is type(args[1]) and first.device == args[1].device
        if op in _ZEROINGS:
            for member in members:
                if isinstance(member, Spent):
                    member.record.is_zeroed = True
                else:
                    member.zero_()
            return None if members is first else first
        if op in _NORMS and others in ([], [2], [2, None]):
            norms = [_norm(member, kwargs.get("dtype")) for member in members]
            return norms if members is first else norms[0]
        if op in _SCALINGS and not kwargs and all(map(_is_one, others)):
            return None if members is first else first
        raise refusal(*_complaint(op))


def _complaint(op: Any) -> tuple[str, str]:
    name = op.__name__
    if "unscale" in name:
        return "a GradScaler cannot unscale their gradients", (
            "Use bfloat16, which needs no scaler (bf16=True for Hugging Face's Trainer, "
            'precision="bf16-mixed" for Lightning), or leave out in_backward.'
        )
    if op in _SCALINGS or op in _NORMS or "clamp" in name:
        return f"their gradients cannot be clipped, scaled or masked (by {name})", _CLIPPING
    return f"their gradients are gone, and `{name}` cannot use them", (
        "Do that in the rule or in a hook (Tensor.register_hook), or leave out in_backward."
    )


class Measured(torch.Tensor):
    """A spent gradient's norm, or what was computed from it.

    A factor that comes from a norm is a clip's, and is refused even while it is 1. But a clip to
    infinity, by which Hugging Face's Trainer only measures, can never bite.
    """

    met_infinity = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = leaves((args, kwargs))
        with private.no_subclass_functions():
            if any(isinstance(leaf, Spent) for leaf in given):
                return func(*args, **(kwargs or {}))
            args, kwargs = map_tensors((args, kwargs), _unmeasured)
        met_infinity = any(
            leaf.met_infinity if isinstance(leaf, cls) else type(leaf) is float and leaf == math.inf
            for leaf in given
        )

        def measured(tensor: torch.Tensor) -> torch.Tensor:
            # A stack of norms is still one. A weight that was scaled by one is not.
            if type(tensor) is not torch.Tensor or tensor.numel() > len(given):
                return tensor
            result = tensor.as_subclass(cls)
            result.met_infinity = met_infinity
            return result

        return map_tensors(func(*args, **(kwargs or {})), measured)


def _unmeasured(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor) if isinstance(tensor, Measured) else tensor


def _norm(gradient: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    if not isinstance(gradient, Spent):
        ordinary: torch.Tensor = torch.linalg.vector_norm(gradient, dtype=dtype)
        return ordinary
    norm: Any = gradient.record.norm
    whole: torch.Tensor = norm.full_tensor() if is_dtensor(norm) else norm
    copy = whole.to(gradient.device, dtype or gradient.dtype.to_real(), copy=True)
    copy = copy.zero_() if gradient.record.is_zeroed else copy
    measured: Measured = private.make_subclass(Measured, copy)
    return measured


def _is_one(factor: Any) -> bool:
    if isinstance(factor, Measured):
        return factor.met_infinity
    if isinstance(factor, torch.Tensor):
        return not isinstance(factor, Spent) and factor.numel() == 1 and factor.item() == 1
    return bool(factor == 1)
