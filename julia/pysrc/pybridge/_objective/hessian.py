"""The product of a loss's Hessian with a vector, by differentiating its gradient."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from pybridge._autograd.nodes import nodes_below
from pybridge._objective.weights import Weights


@contextlib.contextmanager
def twice_differentiable() -> Iterator[None]:
    """Fused attention and compiled code have no second derivative, and their plain forms do."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if "torch._dynamo" in sys.modules:  # or nothing is compiled, and importing it is slow
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def multiply(loss: torch.Tensor, weights: Weights, vector: torch.Tensor, out: torch.Tensor) -> None:
    parameters, parts = weights.parameters, weights.parts
    # With a seed that has a graph, so does all that torch computes from it. What has none was
    # computed behind torch's back, and its part of the product would be left out.
    seed = torch.ones_like(loss, requires_grad=True)
    with contextlib.ExitStack() as hooks:
        for node in nodes_below([loss]):
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                hooks.enter_context(node.register_hook(_checker(type(node).__name__)))
        gradients = torch.autograd.grad(
            loss, parameters, seed, create_graph=True, allow_unused=True
        )
    out.zero_()
    varying = [
        (gradient.to_dense(), part.of(vector).to(gradient.device, gradient.dtype))
        for part, gradient in zip(parts, gradients, strict=True)
        if gradient is not None and gradient.requires_grad
    ]
    if not varying:
        return
    outputs, directions = zip(*varying, strict=True)
    products = torch.autograd.grad(outputs, parameters, directions, allow_unused=True)
    for part, product in zip(parts, products, strict=True):
        if product is not None:
            part.of(out).copy_(product.to_dense())


def _checker(name: str) -> Any:
    def check(results: Any, _seeds: Any) -> None:
        if any(_is_cut_off(result) for result in results if result is not None):
            raise RuntimeError(
                f"the loss uses {name.removesuffix('Backward')}, which has only a first "
                "derivative, so the Hessian's product would be wrong. Write its backward in "
                "torch's own operations, without once_differentiable."
            )

    return check


def _is_cut_off(result: torch.Tensor) -> bool:
    if not result.requires_grad:
        return bool(result.any())
    return result.grad_fn is not None and result.grad_fn.name() == "torch::autograd::Error"
