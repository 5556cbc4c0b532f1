"""The steps of an Objective. Python's and Julia's `Objective` are both fronts for this."""

import ctypes
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from pybridge._governor.out_of_memory import is_out_of_memory, retry_on_oom
from pybridge._objective.bound import Batch, Bound
from pybridge._objective.checkpoint import BufferCheckpoint, RandomCheckpoint
from pybridge._objective.checks import check_flat
from pybridge._objective.flat import whole
from pybridge._objective.ranks import Ranks, join_ranks

_open_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class Engine:
    def __init__(
        self, model: nn.Module, loss: Callable[..., Any], staged: bool | None, distributed: Any
    ) -> None:
        self._ranks: Ranks | None = join_ranks(distributed)
        with torch.inference_mode(False):
            if self._ranks:
                spare = self._ranks.spare
                bound = self._ranks.agree_on(lambda: Bound(model, loss, staged, spare))
            else:
                bound = Bound(model, loss, staged, 0)
            close_engines_over(  # a parameter can lie in only one flat vector
                [slot.parameter for slot in bound.flat.slots.values()],
                "this Objective was closed when a second Objective took over its model's "
                "parameters. Use the newer one; one loss function can serve several purposes.",
            )
            bound.flat.bind()
            if self._ranks:
                self._ranks.share_weights(bound)
            bound.take_in_changes()
        self._state: Bound | str = bound  # or why it is closed
        self.layout = {name: slot.span for name, slot in bound.flat.slots.items()}
        self.front: Any = None  # a weak reference to Python's Objective
        self._frozen, self._lease = ctypes.c_bool(), None
        _open_engines.add(self)

    @property
    def bound(self) -> Bound:
        if isinstance(self._state, str):
            raise RuntimeError(self._state)
        return self._state

    @property
    def parameters(self) -> torch.Tensor:
        return self.bound.parameters

    @property
    def gradient(self) -> torch.Tensor:
        return self.bound.gradient

    def new_aliases(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The parameters and the gradient, as tensors that no user's code can move."""
        shared = self.bound.shared
        return whole(shared.data), whole(shared.gradient)

    def __call__(self, *batch: Any) -> float:
        bound = self.bound
        loss = self._averaged(lambda: self._pass(batch, bound.backward), bound.flat.message)
        bound.publish_gradient()
        return loss

    def loss_only(self, batch: Batch) -> float:
        # Still with a graph: without one, torch may choose kernels that round differently.
        return self._averaged(lambda: self._pass(batch, lambda _loss: None), self._message(0))

    def hvp(self, vector: Any, *batch: Any) -> torch.Tensor:
        bound = self.bound
        data = bound.flat.data
        message = self._message(len(data))
        product = message[: len(data)]

        def multiply() -> float:
            direction = check_flat(vector, data, "the vector").to(data)
            return self._pass(batch, lambda loss: bound.multiply_hessian(loss, direction, product))

        buffers, generators = BufferCheckpoint(bound.modules()), RandomCheckpoint(data.device)
        try:
            self._averaged(multiply, message)
        finally:
            buffers.restore()
            generators.restore()
        return product.to(bound.shared.data.device)

    def accumulate(self, batches: Iterable[Any], weights: Sequence[float] | None) -> float:
        bound = self.bound
        buffers = BufferCheckpoint(bound.modules())
        try:
            loss = self._averaged(lambda: self._mean_over(batches, weights), bound.flat.message)
        except BaseException:
            buffers.restore()
            raise
        bound.publish_gradient()
        return loss

    def accumulate_from(self, next_batch: Callable[[], Any], weights: Any) -> float:
        return self.accumulate(iter(next_batch, None), weights)

    def _mean_over(self, batches: Iterable[Any], weights: Sequence[float] | None) -> float:
        bound = self.bound
        given = None if weights is None else [float(weight) for weight in weights]
        if given is not None and not (all(0 <= w < math.inf for w in given) and any(given)):
            raise ValueError("the weights must be finite, none negative, and not all zero.")
        shares = itertools.repeat(1.0) if given is None else iter(given)
        mismatch = "there must be as many weights as batches. Give one for each, or none."
        # Apart from the gradient, so that a micro-batch that runs out of memory can be redone.
        gradient = bound.flat.gradient
        mean = torch.zeros_like(gradient, dtype=torch.promote_types(gradient.dtype, torch.float32))
        loss = total = 0.0
        for batch in batches:
            if not isinstance(batch, (tuple, list)):
                raise TypeError(
                    "each batch must be a tuple of the loss's arguments, not a "
                    f"{type(batch).__name__}. For one argument, write (x,)."
                )
            share = next(shares, None)
            if share is None:
                raise ValueError(mismatch)
            loss += share * self._pass(tuple(batch), bound.backward)
            mean.add_(gradient, alpha=share)
            total += share
            del batch  # before the next is made
        if given is not None and next(shares, None) is not None:
            raise ValueError(mismatch)
        if not total:
            raise ValueError("there are no batches to accumulate. Is the iterator used up?")
        gradient.copy_(mean.div_(total))
        return loss / total

    def _message(self, length: int) -> torch.Tensor:
        return self.bound.flat.data.new_zeros(length + (self._ranks.spare if self._ranks else 0))

    def _averaged(self, compute: Callable[[], float], message: torch.Tensor) -> float:
        """The mean over all ranks of `compute()`, which fills `message`, and of `message`."""
        if self._ranks is None:
            return compute()
        buffers = BufferCheckpoint(self.bound.modules())
        try:
            return self._ranks.average(compute, message)
        except BaseException:
            buffers.restore()
            raise

    def _pass(self, batch: Batch, differentiate: Callable[[torch.Tensor], None]) -> float:
        return retry_on_oom(lambda: self._attempt(batch, differentiate))

    def _attempt(self, batch: Batch, differentiate: Callable[[torch.Tensor], None]) -> float:
        """One try, which leaves the model as it was if it fails."""
        bound = self.bound
        modules = bound.modules()
        bound.sync(modules)
        buffers, generators = BufferCheckpoint(modules), RandomCheckpoint(bound.flat.data.device)
        try:
            self._frozen.value = True
            with torch.enable_grad():
                loss = bound.forward(batch)
                # A device's backward thread could not enter Julia.
                with torch.autograd.set_multithreading_enabled(False):
                    differentiate(loss)
            return float(loss.item())
        except BaseException as error:
            buffers.restore()
            if is_out_of_memory(error):  # any other error might only recur with the same draws
                generators.restore()
            raise
        finally:
            self._frozen.value = False
            # Now, not at the next call: by then the optimiser has stepped, and taking in what
            # the forward pass did to a weight would undo that step.
            bound.take_in_changes()
            torch.clear_autocast_cache()

    def guard_with(self, lease: Any, flag_address: int) -> None:
        """Set the `frozen` flag of Julia's `lease` on the parameters during each pass.

        Autograd would not see a write by Julia between the forward and the backward pass.
        """
        self._frozen, self._lease = ctypes.c_bool.from_address(flag_address), lease

    def sync(self) -> None:
        bound = self.bound
        bound.sync(bound.modules())

    def close(self, reason: str = "this Objective is closed. Make a new one.") -> None:
        bound = self._state
        if isinstance(bound, str):
            return
        with torch.inference_mode(False):
            if bound.mirror:
                bound.mirror.pull_weights()
                bound.mirror.push_weights()
            bound.flat.unbind()
        self._state = reason
        _open_engines.discard(self)

    def describe(self) -> str:
        if isinstance(self._state, str):
            return "closed"
        data = self._state.flat.data
        staged = ", staged" if self._state.mirror else ""
        ranks = f", over {self._ranks.size} ranks" if self._ranks else ""
        return f"{len(data)} parameters of {data.dtype} on {data.device}{staged}{ranks}"


def close_engines_over(tensors: Iterable[torch.Tensor], reason: str) -> None:
    wanted = set(map(id, tensors))
    for engine in list(_open_engines):
        if any(id(slot.parameter) in wanted for slot in engine.bound.flat.slots.values()):
            engine.close(reason)
