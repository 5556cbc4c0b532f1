"""What an Objective refuses, found before anything is changed."""

import functools
from typing import Any

import torch
from torch import nn

from pybridge._memory.moving import check_memory, is_dense, reach

_REAL = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_COMPLEX = (torch.complex32, torch.complex64, torch.complex128)


def trainable_parameters(model: Any) -> dict[str, nn.Parameter]:
    """The parameters that go in the flat vector, by name. Tied weights appear once."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"the model must be a torch.nn.Module, not a {type(model).__name__}. "
            "Put loose tensors in an nn.ParameterList or an nn.ParameterDict."
        )
    tensors = {**dict(model.named_buffers()), **dict(model.named_parameters())}
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"{name!r} belongs to a lazy module and has no shape yet. "
                "Run one batch through the model first."
            )
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not trainable:
        raise ValueError(
            "the model has no parameter that requires a gradient. Call model.requires_grad_()."
        )
    for name, parameter in trainable.items():
        _check_dense(name, parameter)
    devices = {parameter.device: name for name, parameter in trainable.items()}
    if len(devices) > 1:
        raise ValueError(
            f"one flat vector cannot hold mixed devices: {_examples(devices)}. Move the model, as "
            "with model.to(device), or freeze the odd ones."
        )
    _check_separate(tensors, trainable)
    return trainable


def _examples(names: dict[Any, str]) -> str:
    return ", ".join(f"{name!r} has {value}" for value, name in names.items())


def _check_dense(name: str, parameter: nn.Parameter) -> None:
    if parameter.is_meta:
        raise ValueError(f"{name!r} is on the meta device and has no data. Load its weights first.")
    if not is_dense(parameter):
        raise ValueError(
            f"{name!r} is not an ordinary dense tensor (it is a {type(parameter).__name__} with "
            f"layout {parameter.layout}). Make it dense, or freeze it."
        )
    check_memory(parameter, repr(name))


def _check_separate(tensors: dict[str, torch.Tensor], trainable: dict[str, nn.Parameter]) -> None:
    extents = sorted(
        # On MPS a pointer names a buffer, and means something only within that.
        (f"{x.device} {x.is_mps and x.untyped_storage().data_ptr()}", x.data_ptr(), reach(x), name)
        for name, x in tensors.items()
        if is_dense(x) and not x.is_meta and x.numel()
    )
    # The furthest end so far, of the trainable ones and of the rest.
    ends = {True: (("", 0), ""), False: (("", 0), "")}
    for space, start, nbytes, name in extents:
        for is_trainable, (end, other) in ends.items():
            if (space, start) < end and (is_trainable or name in trainable):
                raise ValueError(
                    f"{other!r} and {name!r} are distinct tensors on one storage, which a flat "
                    "vector cannot hold. Use one Parameter object for both, or clone one."
                )
        ends[name in trainable] = max(ends[name in trainable], ((space, start + nbytes), name))


def vector_dtype(trainable: dict[str, nn.Parameter], wanted: Any) -> torch.dtype:
    """The type of the flat vectors, which must hold every parameter exactly."""
    dtypes = {parameter.dtype: name for name, parameter in trainable.items()}
    if wanted is None and len(dtypes) == 1:
        return next(iter(dtypes))
    kind = next((kind for kind in (_REAL, _COMPLEX) if dtypes.keys() <= set(kind)), None)
    if kind is None:
        raise ValueError(
            f"one flat vector cannot hold these mixed dtypes: {_examples(dtypes)}. They must be "
            "all real or all complex, of 16 bits or more. Convert or freeze the odd ones."
        )
    least = functools.reduce(torch.promote_types, dtypes)
    if wanted is None:
        return least
    if not isinstance(wanted, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, such as torch.float32, not {wanted!r}.")
    if wanted not in kind or torch.promote_types(wanted, least) != wanted:
        raise ValueError(
            f"a vector of {wanted} cannot hold the model's weights: {_examples(dtypes)}. "
            f"Choose {least}, or convert the model."
        )
    return wanted


def check_loss(value: Any, *, needs_graph: bool) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(
            f"the loss function returned a {type(value).__name__}, not a scalar tensor. "
            "Return the tensor itself, with no .item() or float(), or the pair (loss, metrics). "
            "Of a transformer's output, return its .loss."
        )
    if value.numel() != 1:
        raise ValueError(
            f"the loss must be a scalar, but has shape {tuple(value.shape)}. "
            "Reduce it, as with .mean() or .sum()."
        )
    if value.is_complex():
        raise ValueError("the loss must be real, but is complex. Take its .real or its .abs().")
    if needs_graph and not value.requires_grad:
        raise ValueError(
            "the loss does not depend on the model's parameters. Compute it from the model in "
            "torch, with no detach(), no_grad() or inference_mode()."
        )
    return value
