"""One batch's Hessian, Jacobian or Gauss-Newton matrix, as a chain of backward passes.

A backward pass from `outputs` to `inputs` multiplies by the transpose of their Jacobian. From the
gradient to the weights, that is the Hessian. From Jᵀu to u, it is J itself.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from pybridge import _torch_private as private
from pybridge._autograd.nodes import nodes_below
from pybridge._memory.trees import map_all_tensors
from pybridge._objective.batches import Batch, split_metrics
from pybridge._objective.checks import check_loss
from pybridge._objective.plain_forms import PlainNorms, refuse_fused_norms
from pybridge._objective.weights import Weights
from pybridge._report.graph import kept_by

Tensors = Sequence[torch.Tensor | None]  # None stands for zeros

# Vectors go through a graph together, while their number times its size is within this.
_BYTES_AT_ONCE, _MOST_AT_ONCE = 2**27, 256


class Backward(NamedTuple):
    outputs: Tensors
    inputs: Sequence[torch.Tensor]

    def __call__(self, seeds: Tensors, *, graph: bool = False, many: bool = False) -> Tensors:
        pairs = [
            (y, _like(y, seed))
            for y, seed in zip(self.outputs, seeds, strict=True)
            if y is not None and y.requires_grad and seed is not None
        ]
        if not pairs:
            return [None] * len(self.inputs)
        outputs, seeds = zip(*pairs, strict=True)
        if many or not private.run_backward or torch.overrides.has_torch_function(outputs):
            options = {"create_graph": graph, "allow_unused": True, "is_grads_batched": many}
            return torch.autograd.grad(outputs, self.inputs, seeds, retain_graph=True, **options)
        # `grad`'s own checks cost a tenth of a small model's product.
        inputs = tuple(self.inputs)
        with PlainNorms():
            return private.run_backward(  # type: ignore[no-any-return]
                outputs, seeds, True, graph, inputs, allow_unreachable=True, accumulate_grad=False
            )

    def with_graph(self, seeds: Sequence[torch.Tensor]) -> Tensors:
        """The seeds have a graph, and so has all that torch computes from them.

        What has none was computed behind torch's back, and its part of a product would be left out.
        """
        with contextlib.ExitStack() as hooks:
            for node in nodes_below(y for y in self.outputs if y is not None):
                if isinstance(node, torch.autograd.function.BackwardCFunction):
                    hooks.enter_context(node.register_hook(_checker(type(node).__name__)))
            return [x if x is None else x.to_dense() for x in self(seeds, graph=True)]

    def transposed(self) -> "Backward":
        # Any values will do, but equal ones may cancel, and hide from `with_graph` what is cut off.
        seeds = [_uneven_like(y).requires_grad_() for y in self.outputs if y is not None]
        return Backward(self.with_graph(seeds), seeds)


def _like(y: torch.Tensor, seed: torch.Tensor) -> torch.Tensor:
    fits = seed.dtype is y.dtype and seed.layout is torch.strided and seed.device == y.device
    return seed if fits else seed.to_dense().to(y.device, y.dtype)


def _uneven_like(y: torch.Tensor) -> torch.Tensor:
    return torch.arange(y.numel(), device=y.device).cos().to(y.dtype).view(y.shape)


def _second_derivative(loss: torch.Tensor, inputs: Sequence[torch.Tensor]) -> Backward:
    refuse_fused_norms(nodes_below([loss]))
    seed = torch.ones_like(loss, requires_grad=True)
    return Backward(Backward([loss], inputs).with_graph([seed]), inputs)


def _checker(name: str) -> Any:
    def check(results: Any, _seeds: Any) -> None:
        if any(_is_cut_off(result) for result in results if result is not None):
            raise RuntimeError(
                f"the model uses {name.removesuffix('Backward')}, which has only a first "
                "derivative, so this product would be wrong. Write its backward in torch's own "
                "operations, without once_differentiable."
            )

    return check


def _is_cut_off(result: torch.Tensor) -> bool:
    if not result.requires_grad:
        return bool(result.any())
    return result.grad_fn is not None and result.grad_fn.name() == "torch::autograd::Error"


class Chain:
    """Backward passes, each on the last one's result. An end is the weights or one flat tensor."""

    def __init__(self, weights: Weights, *passes: Backward, flat_ends: tuple[bool, bool]) -> None:
        self._passes = passes
        self._split, self._join = (None if is_flat else weights.parts for is_flat in flat_ends)
        self._width: int | None = None

    def multiply(self, vectors: torch.Tensor, out: torch.Tensor) -> None:
        """Each row of `out` gets the product with that row of `vectors`."""
        if self._width is None and len(vectors) > 1:
            self._width = min(_BYTES_AT_ONCE // self._nbytes(), _MOST_AT_ONCE)
        if len(vectors) > 1 and self._width and self._width > 1:
            try:
                for some in zip(vectors.split(self._width), out.split(self._width), strict=True):
                    self._multiply(*some)
                return
            except RuntimeError:  # Not every operation can take several, and one will tell.
                self._width = 1
        for row in range(len(vectors)):
            self._multiply(vectors[row], out[row])

    def _multiply(self, vectors: torch.Tensor, out: torch.Tensor) -> None:
        values: Tensors = [x.of_each(vectors) for x in self._split] if self._split else [vectors]
        for backward in self._passes:
            values = backward(values, many=vectors.ndim > 1)
        targets = [x.of_each(out) for x in self._join] if self._join else [out]
        for target, value in zip(targets, values, strict=True):
            target.zero_() if value is None else target.copy_(value.to_dense())

    def _nbytes(self) -> int:
        ends = [x for ys, xs in self._passes for x in (*ys, *xs) if x is not None]
        held = [*ends, *(x for node in nodes_below(ends) for x in kept_by(node))]
        return 1 + sum(x.numel() * x.element_size() for x in held if torch.is_tensor(x))


class Graph:
    """A forward pass, and the chains that multiply by its matrix and by the transpose of that."""

    def __init__(self, value: torch.Tensor, make_chain: Callable[[bool], Chain]) -> None:
        self.value, self._make_chain = value.detach(), make_chain
        self._chains: dict[bool, Chain] = {}

    def chain(self, *, transposed: bool = False) -> Chain:
        if transposed not in self._chains:
            self._chains[transposed] = self._make_chain(transposed)
        return self._chains[transposed]


def hessian(loss: Callable[..., Any], weights: Weights, batch: Batch) -> Graph:
    value = _scalar(loss(weights.model(), *batch.args, **batch.keywords))
    if any(p.grad is not None for p in weights.parameters):
        raise RuntimeError(
            "the loss calls backward() itself, and that part of the gradient has no derivative. "
            "Add that term to the loss that you return, or use torch.autograd.grad for an input's."
        )

    def chain(_transposed: bool) -> Chain:
        second = _second_derivative(value, weights.parameters)
        return Chain(weights, second, flat_ends=(False, False))

    return Graph(value, chain)


def jacobian(f: Callable[..., Any], weights: Weights, batch: Batch) -> Graph:
    parts = [
        y.reshape(-1) for y in _real_tensors(f(weights.model(), *batch.args, **batch.keywords))
    ]
    _check_graph(parts)
    value = parts[0] if len(parts) == 1 else torch.cat([y.to(weights.device) for y in parts])
    backward = Backward([value], weights.parameters)

    def chain(transposed: bool) -> Chain:
        one = backward if transposed else backward.transposed()
        return Chain(weights, one, flat_ends=(transposed, not transposed))

    return Graph(value, chain)


def gauss_newton(
    f: Callable[..., Any], criterion: Callable[..., Any], weights: Weights, batch: Batch
) -> Graph:
    outputs: list[torch.Tensor] = []
    cuts: list[torch.Tensor] = []
    result = f(weights.model(), *batch.args, **batch.keywords)
    result = map_all_tensors(result, functools.partial(_cut, outputs, cuts))
    _check_graph(outputs)
    value = _scalar(criterion(result, *batch.args, **batch.keywords))
    # An output that the criterion ignores, such as a transformer's cache, must cost nothing.
    leaves = {id(getattr(node, "variable", None)) for node in nodes_below([value])} | {id(value)}
    used = [i for i, cut in enumerate(cuts) if id(cut) in leaves]
    if not used:
        raise ValueError(
            "the criterion uses none of f's outputs. Compute it from its first argument."
        )
    outputs, cuts = [outputs[i] for i in used], [cuts[i] for i in used]

    def chain(_transposed: bool) -> Chain:
        backward = Backward(outputs, weights.parameters)
        passes = backward.transposed(), _second_derivative(value, cuts), backward
        return Chain(weights, *passes, flat_ends=(False, False))

    return Graph(value, chain)


def _cut(outputs: list[torch.Tensor], cuts: list[torch.Tensor], y: torch.Tensor) -> torch.Tensor:
    if not y.requires_grad:
        return y
    outputs.append(y)
    cuts.append(y.detach().requires_grad_())
    return cuts[-1]


def _scalar(result: Any) -> torch.Tensor:
    return check_loss(split_metrics(result)[0], needs_graph=True)


def _real_tensors(result: Any) -> Iterator[torch.Tensor]:
    if isinstance(result, (tuple, list, Mapping)):
        for item in result.values() if isinstance(result, Mapping) else result:
            yield from _real_tensors(item)
    elif torch.is_tensor(result) and result.is_floating_point():
        yield result
    else:
        raise TypeError(
            "f must return a real floating-point tensor, or a tuple, list or dict of them, and it "
            f"gave a {getattr(result, 'dtype', type(result).__name__)}. Of a transformer's output, "
            "return its .logits, and of a complex tensor, torch.view_as_real of it."
        )


def _check_graph(outputs: list[torch.Tensor]) -> None:
    if not any(y.requires_grad for y in outputs):
        raise ValueError(
            "f's result does not depend on the model's parameters. Compute it from the model in "
            "torch, with no detach(), no_grad() or inference_mode()."
        )
