"""The calls of an Objective. Python's and Julia's `Objective` are both fronts for this.

A call goes one way: through the ranks, over its batches, through the retry, to one pass.
"""

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from pybridge import _gate
from pybridge import _torch_private as private
from pybridge._objective import undo
from pybridge._objective.aliased import Aliased, can_move, own_storage
from pybridge._objective.batches import Batch, Batches, blend, split_metrics, written_batch
from pybridge._objective.checks import check_loss, trainable_parameters, vector_dtype
from pybridge._objective.copied import Copied
from pybridge._objective.fused_norms import Norms, WrongNorms
from pybridge._objective.plain_forms import PlainNorms
from pybridge._objective.ranks import join_ranks
from pybridge._objective.vectors import Named, Vector, assign, guarded
from pybridge._objective.weights import (
    IN_PASS,
    SUPERSEDED,
    Weights,
    close_objectives_over,
)
from pybridge._recovery import after_reclaiming, is_out_of_memory

T = TypeVar("T")
Data = Batch | Batches
Differentiate = Callable[[torch.Tensor], None] | None  # what to do with a loss and its graph

_AS_THEY_ARE = contextlib.nullcontext()


def _new_weights(model: nn.Module, staged: bool | None, wanted: Any, spare: int) -> Weights:
    trainable = trainable_parameters(model)
    dtype, parameters = vector_dtype(trainable, wanted), list(trainable.values())
    if staged is None:
        staged = not _gate.shares_memory_of(parameters[0].device)
    close_objectives_over(parameters, SUPERSEDED)
    if staged or any(p.dtype != dtype for p in parameters) or not can_move(parameters):
        return Copied(model, trainable, spare, dtype, staged)
    return Aliased(model, trainable, spare)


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
        if not callable(loss):
            raise TypeError(
                f"the loss must be a function loss(model, *batch), not a {type(loss).__name__}."
            )
        self.on_device, staged = on_device, False if on_device else staged
        self._model, self.loss, self.ranks = model, loss, join_ranks(distributed)
        self.turns = threading.RLock()  # held by the thread that computes
        with torch.inference_mode(False):
            weights = self.ranks.agree_on(lambda n: _new_weights(model, staged, dtype, n))
            weights.take_in(weights.everything)
            self._vectors: list[Vector] = [
                guarded(own_storage(x), weights) for x in (weights.data, weights.gradient)
            ]
        self._weights, weights.on_close = weights, weakref.WeakMethod(self._drop)
        self._named: dict[int, Named] = {}
        self._seed = torch.ones((), device="cpu")
        self._draws: bool | None = None  # whether the loss uses NumPy's or Python's generator
        self._norms = Norms()
        self.layout = {part.name: part.span for part in weights.parts}
        self.metrics: Any = None
        self.operators: weakref.WeakSet[Any] = weakref.WeakSet()  # whose graphs hold the weights
        self.front: Any = None  # a weak reference to Python's Objective

    @property
    def weights(self) -> Weights:
        if self._weights.closed:
            raise RuntimeError(self._weights.closed)
        return self._weights

    def vector(self, *, gradient: bool) -> Vector:
        if self._weights.closed:
            raise RuntimeError(self._weights.closed)
        return self._vectors[gradient]

    def assign(self, values: torch.Tensor, *, gradient: bool) -> None:
        assign(self.vector(gradient=gradient), values)

    def named(self, *, gradient: bool) -> Named:
        if gradient not in self._named:
            flat, weights = self.vector(gradient=gradient).unguarded(), self.weights
            with torch.inference_mode(False):
                parts = ((part.name, guarded(part.of(flat), weights)) for part in weights.parts)
                self._named[gradient] = Named(parts)
        return self._named[gradient]

    def sync(self) -> None:
        with self.turns:
            self.weights.sync()

    def differentiate(self, data: Data) -> float:
        with self.turns:
            weights = self.weights
            try:
                loss = self._call(data, self._backward, None)
            except BaseException:
                if not weights.closed:
                    self._forget_gradient()
                raise
            if self.ranks.size > 1:
                weights.put_out(weights.everything, gradient=True)
            return loss

    def loss_only(self, data: Data) -> float:
        with self.turns:
            # Still with a graph: without one, torch may choose kernels that round differently.
            return self._call(data, lambda _loss: None, self._message(0))

    def evaluate(self, data: Data) -> float:
        with self.turns, self._frozen():
            return self._call(data, None, self._message(0), restores=True)

    def attempt(self, batch: Batch, work: Callable[[Batch], T]) -> T:
        """`work(batch)` as a pass that leaves each `.grad` alone."""
        return self._pass(batch, work, False, undo.save_buffers(self.weights.modules()))

    def catch_up(self, modules: list[nn.Module], *, to_train: bool) -> None:
        """Before a pass."""
        weights = self.weights
        weights.follow(modules, to_train=to_train)
        if weights.has_escaped and not weights.lock.value:
            weights.sync()

    def _message(self, length: int) -> torch.Tensor:
        return self.weights.message.new_zeros(length + self.ranks.spare)

    @contextlib.contextmanager
    def _frozen(self) -> Iterator[None]:
        """Not `no_grad`, under which a loss could not differentiate by its input."""
        modes = [(module, module.training) for module in self.weights.modules()]
        trainable = [p for p in self._model.parameters() if p.requires_grad]
        try:
            self._model.eval()
            for parameter in trainable:
                parameter.requires_grad_(False)
            yield
        finally:
            for parameter in trainable:
                parameter.requires_grad_(True)
            for module, mode in modes:
                if module.training != mode:
                    module.train(mode)  # which a module may have overridden to do more
            for module, mode in modes:
                module.training = mode

    def _call(
        self, data: Data, differentiate: Differentiate, message: Any, *, restores: bool = False
    ) -> float:
        """The mean loss over ranks. `differentiate` fills `message`, or with none the gradient."""
        weights, fills = self._weights, message is None
        message, modules = weights.message if fills else message, weights.modules()
        buffers = undo.save_buffers(modules)

        def compute() -> tuple[float, Any]:
            self.catch_up(modules, to_train=differentiate is not None)
            if isinstance(data, Batches):
                result = message[: len(message) - self.ranks.spare]
                return self._mean_over(data, differentiate, fills, result)
            outcome = self._pass(
                data, functools.partial(self._loss_on, differentiate), fills, buffers
            )
            if fills:
                weights.take_in(weights.everything)
            return outcome

        try:
            loss, metrics = self.ranks.average(compute, message)
        except BaseException as error:
            if complaint := undo.put_back(buffers):
                error.add_note(complaint)
            if isinstance(error, RuntimeError) and not weights.closed:
                weights.check_fit(weights.everything)  # which names the cause, if it is that
            raise
        if restores and (complaint := undo.put_back(buffers)):
            raise RuntimeError(complaint)
        self.metrics = metrics
        return loss

    def _mean_over(
        self, batches: Batches, differentiate: Differentiate, fills: bool, result: torch.Tensor
    ) -> tuple[float, Any]:
        """The sum is apart from `result`, so that a batch that runs out of memory can be redone.

        A staged gradient is summed in `.grad` instead, in units of the newest batch's share. That
        needs no more of the device's memory, and one copy to the host.
        """
        weights, in_grad = self._weights, fills and self._weights.sums_in_grad
        wide = torch.promote_types(result.dtype, torch.float32)
        mean = torch.zeros_like(result[:0] if in_grad else result, dtype=wide)
        loss, total, unit, metrics = 0.0, 0.0, 0.0, None
        for batch, share in batches.each():
            earlier = self._scaled_grads(unit / share) if unit else {}
            add = functools.partial(self._backward, earlier=earlier) if in_grad else differentiate
            buffers = undo.save_buffers(weights.modules())
            work = functools.partial(self._loss_on, add)
            value, new = self._pass(batch, work, fills, buffers, earlier.values())
            del batch  # before the next is made
            if fills and not in_grad:
                weights.take_in(weights.everything)
            if not in_grad:
                mean.add_(result, alpha=share)
            loss, total, unit = loss + share * value, total + share, share * in_grad
            metrics = blend(metrics, new, share / total, {})
        if in_grad:
            self._scaled_grads(unit / total)
            weights.take_in(weights.everything)
        else:
            result.copy_(mean.div_(total))
            if fills:
                weights.put_out(weights.everything, gradient=True)
        return loss / total, metrics

    def _scaled_grads(self, factor: float) -> dict[Any, torch.Tensor]:
        grads = {p: p.grad for p in self._weights.parameters if p.grad is not None}
        return grads if factor == 1 else {p: grad.mul_(factor) for p, grad in grads.items()}

    def _pass(
        self,
        batch: Batch,
        work: Callable[[Batch], T],
        fills: bool,
        buffers: list[undo.SavedBuffer],
        sums: Iterable[torch.Tensor] = (),
    ) -> T:
        """If memory runs out, or it needs plain norms, it is run again, if it can be undone."""
        inputs, sums_before = batch.versions(), sum(map(private.version, sums))
        # Saving NumPy's generator takes a third of a tiny model's step.
        generators = undo.SavedGenerators(
            self._weights.device, with_pythons=self._draws is not False
        )
        outcome = None
        try:
            outcome = self._run(batch, work, fills)
        except Exception as error:
            needs_plain = isinstance(error, WrongNorms) and not self._norms.are_plain
            if not (needs_plain or is_out_of_memory(error)):
                raise
            self._norms.are_plain |= needs_plain
            if any(private.version(x) != version for x, version in inputs):
                what = "needs its norms in other forms" if needs_plain else "found no room"
                raise written_batch(f"a step that {what} cannot be redone") from error
            has_written = any(not saved.is_persistent() for saved in undo.changed(buffers))
            if (
                has_written
                or sums_before != sum(map(private.version, sums))
                or undo.put_back(buffers)
            ):
                error.add_note(
                    "It was not tried again, since what it had written cannot be undone."
                    + " The next call will use forms that are right." * needs_plain
                )
                raise
        if outcome is None:
            generators.restore()
            if needs_plain:
                return self._pass(batch, work, fills, buffers, sums)
            outcome = after_reclaiming(lambda: self._run(batch, work, fills))
        if self._draws is None and fills:
            self._draws = generators.have_pythons_drawn()
        if batch.watch:
            batch.watch(batch.position, [x for x, old in inputs if private.version(x) != old])
        return outcome

    def _forget_gradient(self) -> None:
        for parameter in self._weights.parameters:
            parameter.grad = None
        self._weights.start_gradient()

    def _run(self, batch: Batch, work: Callable[[Batch], T], fills: bool) -> T:
        """torch's `zero_grad()`, and then `work`. Unless it `fills`, `.grad` is put back."""
        weights, had_graph = self._weights, torch.is_grad_enabled()
        grads = {} if fills else {p: p.grad for p in weights.parameters}
        lock, outer = weights.lock, weights.lock.value
        try:
            lock.value = IN_PASS
            if fills:
                self._forget_gradient()
            for parameter in grads:
                parameter.grad = None
            if not had_graph:
                torch.set_grad_enabled(True)
            torch.clear_autocast_cache()  # An enclosing autocast would use casts of old weights.
            return work(batch)
        finally:
            # First, and with no call: Ctrl-C could land in one, and leave the vector locked.
            weights.lock.value = outer if weights.lock.value == IN_PASS else weights.lock.value
            if torch.is_grad_enabled() != had_graph:
                torch.set_grad_enabled(had_graph)
            for parameter, grad in grads.items():
                if grad is None or grad.dtype == parameter.dtype:
                    parameter.grad = grad
            torch.clear_autocast_cache()

    def _loss_on(self, differentiate: Differentiate, batch: Batch) -> tuple[float, Any]:
        loss, metrics = split_metrics(
            self._norms.run(self.loss, self._model, *batch.args, **batch.keywords)
        )
        check_loss(loss, needs_graph=differentiate is not None)
        if differentiate is not None:
            differentiate(loss)
        return float(loss.item()), metrics

    def _backward(self, loss: torch.Tensor, earlier: Any = ()) -> None:
        for parameter in earlier:
            grad, so_far = parameter.grad, earlier[parameter]
            parameter.grad = so_far if grad is None else so_far.add_(grad)
        self._weights.before_backward()
        if not private.run_backward or loss.ndim or torch.overrides.has_torch_function_unary(loss):
            loss.backward()
        else:  # Tensor.backward's own checks cost a tenth of a tiny model's step.
            seed = self._seed
            if seed.dtype != loss.dtype or seed.device != loss.device or private.version(seed):
                seed = self._seed = torch.ones_like(loss)  # again, if a hook has written to it
            # A checkpoint runs its part again, and must do so in the same forms.
            with PlainNorms() if self._norms.are_plain else _AS_THEY_ARE:
                private.run_backward(
                    (loss,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True
                )
        if not self._weights.after_backward():
            warnings.warn(
                "the loss reached none of the model's trainable parameters, so the gradient is "
                "zero. Compute it from the model that the loss function is given, not from "
                "another or from a copy.",
                RuntimeWarning,
                stacklevel=2,
            )

    def close(self) -> None:
        with self.turns:
            self._weights.close("this Objective is closed. Make a new one.")

    def _drop(self) -> None:
        for operator in list(self.operators):
            operator.release(f"this operator's Objective is gone: {self._weights.closed}")
        del self._model, self.loss, self._vectors
        self._named.clear()

    def describe(self) -> str:
        weights = self._weights
        if weights.closed:
            return "closed"
        data = weights.data
        master = ", a master copy" * any(part.dtype != data.dtype for part in weights.parts)
        staged = ", staged" * (weights.is_copy and (data.device != weights.device or not master))
        ranks = f", over {self.ranks.size} ranks" * (self.ranks.size > 1)
        return f"{len(data)} parameters of {data.dtype} on {weights.device}{master}{staged}{ranks}"
