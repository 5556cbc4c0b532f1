"""What Julia's Objective needs of an engine, beyond its steps."""

import ctypes
import operator
from collections.abc import Iterator
from typing import Any

import torch

from pybridge._memory.trees import map_tensors
from pybridge._objective.batches import Batch, Batches
from pybridge._objective.engine import Engine
from pybridge._objective.operators import Operator


def new_engine(
    model: Any,
    loss: Any,
    staged: Any,
    distributed: Any,
    dtype: Any,
    on_device: bool,
    has_bfloat16: bool,
) -> Engine:
    if isinstance(dtype, str):
        dtype = getattr(torch, dtype, dtype)
    elif dtype is None and not has_bfloat16 and isinstance(model, torch.nn.Module):
        dtypes = {p.dtype for p in model.parameters() if p.requires_grad}
        dtype = torch.float32 if dtypes == {torch.bfloat16} else None
    return Engine(model, loss, staged, distributed, dtype, on_device)


def engine_parts(engine: Engine, has_bfloat16: bool) -> tuple[Any, ...]:
    """Whether the vectors are to be `TorchArray`s, and a list of their parts."""
    if engine.weights.data.dtype == torch.bfloat16 and not has_bfloat16:
        raise TypeError(
            "Julia has no type for bfloat16 elements. Make the Objective with dtype=torch.float32, "
            "which also keeps small steps from being rounded away, or run `using BFloat16s`."
        )
    parts = [(x.name, x.span.start, list(x.shape), list(x.strides)) for x in engine.weights.parts]
    return engine.on_device, parts


def engine_vectors(engine: Engine) -> tuple[torch.Tensor, ...]:
    return engine.vector(gradient=False), engine.vector(gradient=True)


def share_lock(engine: Engine, lease: Any, address: int) -> None:
    """Set in place, since two calls into Julia cost a tenth of a tiny model's step."""
    ours, engine.weights.lock = engine.weights.lock, ctypes.c_uint8.from_address(address)
    engine.weights.lock.value = ours.value
    vars(engine.weights.lock)["lease"] = lease  # which keeps that byte


def differentiate_flat(engine: Engine, *batch: Any) -> float:
    return engine.differentiate(Batch(batch, {}))


def metrics(engine: Engine) -> Any:
    """Julia has bfloat16 only with a package."""
    return map_tensors(engine.metrics, lambda t: t.float() if t.dtype == torch.bfloat16 else t)


def operator_parts(operator: Operator) -> tuple[Any, ...]:
    """Its type, shape and kind, and the lease by which Julia's tasks take turns at its engine."""
    held = operator._held
    engine, dtype = held.engine, str(held.dtype).removeprefix("torch.")
    lease = vars(engine.weights.lock).get("lease")
    return dtype, operator.shape, held.name, engine.on_device, lease


def operator_times(operator: Operator, x: torch.Tensor, transposed: bool, into: Any = None) -> Any:
    """The product, unless it goes `into` a vector. Julia's matrices have reversed axes here."""
    transposed ^= operator._transposed
    product = operator._held.times(x.t(), transposed, converts=True, into=into)
    return product.t() if into is None else None


def operator_dense(operator: Operator, transposed: bool) -> torch.Tensor:
    return (operator if transposed else operator.T).to_dense().cpu()


def new_batches(start: Any, weights: Any, keywords: dict[str, Any]) -> Batches:
    return Batches(_JuliaBatches(start), weights, keywords)


class _JuliaBatches:
    """`start()` gives a function that gives each batch in a tuple of one, and then None."""

    def __init__(self, start: Any) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Any]:
        return map(operator.itemgetter(0), iter(self._start(), None))
