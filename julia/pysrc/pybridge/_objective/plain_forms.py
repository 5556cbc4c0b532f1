"""Running a model in forms whose higher derivatives exist and are right.

Fused attention and compiled code have no second derivative. torch's fused norms have wrong ones,
since their backward passes take the saved statistics for constants: weight norm from the second
derivative on, and layer, batch and instance norm from the third, which the Hessian of a loss with
derivatives by its input needs.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from pybridge import _torch_private as private


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if "torch._dynamo" in sys.modules:  # or nothing is compiled, and importing it is slow
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


class PlainNorms(torch.overrides.TorchFunctionMode):
    """For forward passes, and for backward ones too, in which a checkpoint runs its part again."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _FORMS:
            return func(*args, **kwargs or {})
        with torch.no_grad():  # for its checks, its running statistics and its type
            dtype = func(*args, **kwargs or {}).dtype
        return _FORMS[func](*args, **kwargs or {}).to(dtype)


def refuse_fused_norms(nodes: Iterable[Any]) -> None:
    for name in (type(node).__name__ for node in nodes):
        if name.startswith("WeightNormInterface") or "NormBackwardBackward" in name:
            raise RuntimeError(
                f"torch's derivative of {name} is wrong, so this product would be too. Use "
                "torch.nn's own layer for it, outside TorchScript."
            )


def _normalized(x: Tensor, axes: list[int], eps: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = wide - wide.mean(axes, keepdim=True)
    return centred * (centred.square().mean(axes, keepdim=True) + eps).rsqrt()


def _scaled(y: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _layer_norm(x: Tensor, shape: Sequence[int], *, weight: Any, bias: Any, eps: float) -> Tensor:
    return _scaled(_normalized(x, list(range(-len(shape), 0)), eps), weight, bias)


def _batch_norm(
    x: Tensor, running_mean: Any, running_var: Any, *, eps: float, **options: Any
) -> Tensor:
    """Instance norm too, which says `use_input_stats` for `training`."""

    def by_channel(values: Any) -> Any:
        return values if values is None else values.view(-1, *[1] * (x.ndim - 2))

    mean, variance = by_channel(running_mean), by_channel(running_var)
    weight, bias = by_channel(options["weight"]), by_channel(options["bias"])
    if options.get("training") or options.get("use_input_stats"):
        axes = [0] * ("training" in options) + list(range(2, x.ndim))
        return _scaled(_normalized(x, axes, eps), weight, bias)
    return _scaled(x - mean, _scaled((variance + eps).rsqrt(), weight, None), bias)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


_FORMS: dict[Any, Callable[..., Tensor]] = {
    functional.layer_norm: _layer_norm,
    functional.batch_norm: _batch_norm,
    functional.instance_norm: _batch_norm,
    private.weight_norm: _weight_norm,
}
