"""The steps of an Objective. Python's and Julia's `Objective` are both fronts for this.

A call goes one way: through the reducer, over its batches, through the retry, to `Bound.run`.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import nn

from pybridge._objective import hessian, metrics
from pybridge._objective.batches import Batch, Batches, written_batch
from pybridge._objective.bound import Bound, Differentiate
from pybridge._objective.buffers import History, SavedBuffers
from pybridge._objective.checks import ModelChanged, check_flat
from pybridge._objective.generators import SavedGenerators
from pybridge._objective.ranks import join_ranks
from pybridge._objective.vectors import SUPERSEDED
from pybridge._recovery import is_out_of_memory, retry_on_oom

Data = Batch | Batches
F = TypeVar("F", bound=Callable[..., Any])

# By the id of a parameter, which can lie in only one flat vector.
_owners: "weakref.WeakValueDictionary[int, Engine]" = weakref.WeakValueDictionary()


def _one_at_a_time(method: F) -> F:
    @functools.wraps(method)
    def locked(self: "Engine", *args: Any) -> Any:
        with self.lock:
            return method(self, *args)

    return cast(F, locked)


class Engine:
    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., Any],
        staged: bool | None,
        distributed: Any,
        dtype: torch.dtype | None,
        on_device: bool,
    ) -> None:
        if on_device and staged:
            raise ValueError(
                "on_device keeps the vectors where the model is, and staged keeps them on the "
                "host. Leave out one or the other."
            )
        self.on_device, staged = on_device, False if on_device else staged
        self._reducer = reducer = join_ranks(distributed)
        self._claimed: set[int] = set()
        self.lock = threading.RLock()  # held by the thread that computes
        with torch.inference_mode(False):
            bound = reducer.agree_on(lambda: Bound(model, loss, staged, dtype, reducer.spare))
            self._claim(bound)
            bound.flat.bind(bound.attributes())
            reducer.share_weights(bound)
            bound.take_in()
        self._state: Bound | str = bound  # or why it is closed
        self._history = History()
        self.layout = {slot.name: slot.span for slot in bound.flat.slots}
        self.metrics: Any = None
        self.front: Any = None  # a weak reference to Python's Objective

    @property
    def bound(self) -> Bound:
        if isinstance(self._state, str):
            raise RuntimeError(self._state)
        return self._state

    def _claim(self, bound: Bound) -> None:
        self._disclaim()
        close_engines_over(bound.flat.parameters, SUPERSEDED)
        self._claimed = set(map(id, bound.flat.parameters))
        _owners.update(dict.fromkeys(self._claimed, self))

    def _disclaim(self) -> None:
        while self._claimed:
            del _owners[self._claimed.pop()]

    def _take_in(self, modules: list[nn.Module], *, take_back: bool = True) -> bool:
        bound = self.bound
        if bound.follow(modules):
            self._claim(bound)
        return bound.take_in(take_back=take_back)

    def before_use(self) -> Bound:
        """Take in what torch has done since the last call, before the optimiser takes a step."""
        bound = self.bound
        guard = bound.guard
        if guard.watched.value and not guard.frozen.value:
            guard.watched.value = False
            # A model that no longer fits may be put back, and if not the next call says so.
            try:
                guard.watched.value = self._take_in(bound.modules())
            except (ModelChanged, ValueError):
                return bound
        return bound

    @_one_at_a_time
    def sync(self) -> None:
        bound = self.bound
        self._take_in(bound.modules())
        bound.storage.push_weights()
        torch.clear_autocast_cache()
        bound.guard.watched.value = True

    @_one_at_a_time
    def differentiate(self, data: Data) -> float:
        bound = self.bound
        loss, self.metrics = self._call(data, bound.backward, bound.storage.message)
        bound.storage.publish_gradient()
        return loss

    @_one_at_a_time
    def loss_only(self, data: Data) -> float:
        # Still with a graph: without one, torch may choose kernels that round differently.
        loss, self.metrics = self._call(data, lambda _loss: None, self._message(0))
        return loss

    @_one_at_a_time
    def evaluate(self, data: Data) -> float:
        with self.bound.in_eval_mode():
            loss, self.metrics = self._call(data, None, self._message(0), undo=True)
        return loss

    @_one_at_a_time
    def hvp(self, vector: Any, data: Data) -> torch.Tensor:
        bound = self.bound
        like = bound.storage.data
        message = self._message(len(like))
        product = message[: len(like)]

        def multiply(loss: torch.Tensor) -> None:
            direction = check_flat(vector, like, "the vector").contiguous()
            hessian.multiply(loss, bound.flat.slots, direction, product)

        generators = SavedGenerators(bound.flat.device)
        try:
            with hessian.twice_differentiable():
                self._call(data, multiply, message, undo=True)
        finally:
            generators.restore()
        return product.to(like.device)

    def _message(self, length: int) -> torch.Tensor:
        return self.bound.storage.message.new_zeros(length + self._reducer.spare)

    def save_buffers(self, modules: list[nn.Module]) -> SavedBuffers:
        return SavedBuffers(modules, self._history)

    def _call(
        self,
        data: Data,
        differentiate: Differentiate | None,
        message: torch.Tensor,
        *,
        undo: bool = False,
    ) -> tuple[float, Any]:
        """The mean loss over ranks, and this rank's metrics. `differentiate` fills `message`."""
        bound = self.bound
        modules = bound.modules()
        buffers = self.save_buffers(modules)
        extras = None

        def compute() -> float:
            nonlocal extras
            if isinstance(data, Batch):
                loss, extras = self._pass(data, differentiate, modules, buffers)
            else:
                result = message[: len(message) - self._reducer.spare]
                loss, extras = self._mean_over(data, differentiate, result)
            return loss

        try:
            loss = self._reducer.average(compute, message)
        except BaseException:
            undo = True
            raise
        finally:
            buffers.restore() if undo else buffers.learn()
            bound.storage.end_call()
            bound.guard.watched.value = True
        return loss, extras

    def _mean_over(
        self, batches: Batches, differentiate: Differentiate | None, result: torch.Tensor
    ) -> tuple[float, Any]:
        # Apart from `result`, so that a batch that runs out of memory can be redone.
        mean = extras = None
        loss = total = 0.0
        for batch, share in batches.each():
            modules = self.bound.modules()
            value, new = self._pass(batch, differentiate, modules, self.save_buffers(modules))
            del batch  # before the next is made
            if mean is None:
                mean = torch.zeros_like(
                    result, dtype=torch.promote_types(result.dtype, torch.float)
                )
            mean.add_(result, alpha=share)
            loss += share * value
            total += share
            extras = metrics.blend(extras, new, share / total, {})
        assert mean is not None
        result.copy_(mean.div_(total))
        return loss / total, extras

    def _pass(
        self,
        batch: Batch,
        differentiate: Differentiate | None,
        modules: list[nn.Module],
        buffers: SavedBuffers,
    ) -> tuple[float, Any]:
        bound = self.bound
        versions = batch.versions()
        # With no gradient to compute, weights that were swapped in can stay where they are.
        take_back = differentiate is not None

        def written() -> list[torch.Tensor]:
            return [tensor for tensor, old in versions if tensor._version != old]

        def attempt() -> tuple[float, Any]:
            self._take_in(modules, take_back=take_back)
            generators = SavedGenerators(bound.flat.device)
            if differentiate == bound.backward:
                bound.storage.discard_gradient()
            try:
                return bound.run(batch, differentiate)
            except Exception as error:
                if is_out_of_memory(error):  # any other might only recur with the same draws
                    if written():
                        raise written_batch("a step that found no room cannot be redone") from error
                    buffers.restore()
                    generators.restore()
                raise
            finally:
                # Now, not at the next call: by then the optimiser has stepped, and taking in what
                # the forward pass did to a weight would undo that step.
                bound.storage.take_in(bound.flat.moved() if take_back else [], after_pass=True)

        result = retry_on_oom(attempt)
        if batch.watch and written():
            batch.watch(batch.position, written())
        return result

    @_one_at_a_time
    def close(self, reason: str = "this Objective is closed. Make a new one.") -> None:
        bound = self._state
        if isinstance(bound, str):
            return
        with torch.inference_mode(False):
            bound.storage.take_in([], after_pass=True)
            bound.storage.push_weights()
            bound.flat.unbind(bound.attributes())
        bound.guard.watched.value = False
        bound.guard.retired.value = True
        if reason is SUPERSEDED:
            bound.parameters.retire()
        self._state = reason
        self._disclaim()

    def describe(self) -> str:
        if isinstance(self._state, str):
            return "closed"
        storage = self._state.storage
        what = f"{len(storage.data)} parameters of {storage.data.dtype} on {storage.flat.device}"
        ranks = f", over {self._reducer.size} ranks" if self._reducer.size > 1 else ""
        return f"{what}{storage.remark}{ranks}"


def close_engines_over(tensors: Iterable[torch.Tensor], reason: str) -> None:
    for tensor in tensors:
        if (engine := _owners.get(id(tensor))) is not None:
            engine.close(reason)
