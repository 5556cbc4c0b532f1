"""What an Objective refuses, found before anything is changed."""

from typing import Any

import torch
from torch import nn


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
    _check_uniform(trainable, "dtype", "Convert the model, as with model.float()")
    _check_uniform(trainable, "device", "Move the model, as with model.to(device)")
    _check_separate(model, tensors, trainable)
    return trainable


def _is_dense(tensor: torch.Tensor) -> bool:
    ordinary = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return ordinary and tensor.layout is torch.strided and not tensor.is_nested


def _check_dense(name: str, parameter: nn.Parameter) -> None:
    if parameter.is_meta:
        raise ValueError(f"{name!r} is on the meta device and has no data. Load its weights first.")
    if not _is_dense(parameter):
        raise ValueError(
            f"{name!r} is not an ordinary dense tensor (it is a {type(parameter).__name__} with "
            f"layout {parameter.layout}). Make it dense, or freeze it."
        )


def _check_uniform(trainable: dict[str, nn.Parameter], trait: str, cure: str) -> None:
    examples = {getattr(parameter, trait): name for name, parameter in trainable.items()}
    if len(examples) > 1:
        found = ", ".join(f"{name!r} has {value}" for value, name in examples.items())
        raise ValueError(
            f"one flat vector cannot hold mixed {trait}s: {found}. {cure}, or freeze the odd ones."
        )


def _check_separate(
    model: nn.Module, tensors: dict[str, torch.Tensor], trainable: dict[str, nn.Parameter]
) -> None:
    # cuDNN packs a recurrent layer's weights side by side in one buffer, which ties nothing.
    packed = {id(p) for m in model.modules() if isinstance(m, nn.RNNBase) for p in m.parameters()}
    first_on: dict[int, str] = {}
    for name, tensor in tensors.items():
        if not _is_dense(tensor) or tensor.is_meta or tensor.numel() == 0:
            continue
        if id(tensor) in packed and not tensor.is_cpu:
            continue
        other = first_on.setdefault(tensor.untyped_storage().data_ptr(), name)
        if other != name and (name in trainable or other in trainable):
            raise ValueError(
                f"{other!r} and {name!r} are distinct tensors on one storage, and flattening "
                "would untie them. Use one Parameter object for both, or clone one."
            )


def check_flat(values: Any, like: torch.Tensor, what: str) -> torch.Tensor:
    if not isinstance(values, torch.Tensor) or values.shape != like.shape:
        raise ValueError(
            f"{what} must be a flat tensor of {len(like)} elements, in the order of `layout`."
        )
    return values.detach()


def check_loss(value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(
            f"the loss function returned a {type(value).__name__}, not a scalar tensor. "
            "Return the tensor itself, with no .item() or float()."
        )
    if value.numel() != 1:
        raise ValueError(
            f"the loss must be a scalar, but has shape {tuple(value.shape)}. "
            "Reduce it, as with .mean() or .sum()."
        )
    if value.is_complex():
        raise ValueError("the loss must be real, but is complex. Take its .real or its .abs().")
    if not value.requires_grad:
        raise ValueError(
            "the loss does not depend on the model's parameters. Compute it from the model in "
            "torch, with no detach(), no_grad() or inference_mode()."
        )
    return value
