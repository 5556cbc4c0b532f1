"""A model bound to its flat vectors, and one pass over one batch."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from pybridge._objective import metrics
from pybridge._objective.batches import Batch
from pybridge._objective.checks import check_loss, trainable_parameters, warn_if_shared
from pybridge._objective.guard import Guard
from pybridge._objective.storage import choose_storage
from pybridge._objective.vectors import Vector

# Where `Tensor.backward` ends up, after checks that cost a tenth of a tiny model's step.
_run_backward = getattr(torch.autograd.graph, "_engine_run_backward", None)

Differentiate = Callable[[torch.Tensor], None]


class Bound:
    """All that an open engine holds, so that closing drops it in one go."""

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., Any],
        staged: bool | None,
        dtype: torch.dtype | None,
        spare: int,
    ) -> None:
        if not callable(loss):
            raise TypeError(
                f"the loss must be a function loss(model, *batch), not a {type(loss).__name__}."
            )
        self.model = model
        self.loss = loss
        trainable = trainable_parameters(model)
        warn_if_shared(trainable)
        self.storage = choose_storage(trainable, staged, dtype, spare)
        self.flat = self.storage.flat
        self.parameters = Vector(self.storage.data, self.flat.slots)
        self.gradient = Vector(self.storage.gradient, self.flat.slots)
        self.guard = Guard(self.flat.bytes)
        self._is_aliased = self.storage.data is self.flat.runs[0].data
        self._identities = _identities(self.modules())
        self._seed = self.flat.runs[0].data.new_tensor(1)

    def modules(self) -> list[nn.Module]:
        """What `model.modules()` gives, in a fraction of its time, with parents first."""
        found = [self.model]
        seen = {id(self.model)}
        for module in found:
            for child in module._modules.values():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    found.append(child)
        return found

    def attributes(self) -> Iterator[torch.Tensor]:
        """The tensors that the modules keep outside their parameters and buffers."""
        for module in self.modules():
            for value in vars(module).values():
                items = value.values() if isinstance(value, dict) else value
                for item in items if isinstance(value, (tuple, list, dict)) else (value,):
                    if type(item) is torch.Tensor:
                        yield item

    def follow(self, modules: list[nn.Module]) -> bool:
        """Accept new Parameter objects, and say whether there may be any."""
        identities = _identities(modules)
        if identities == self._identities:
            return False
        with torch.inference_mode(False):
            self.flat.follow(trainable_parameters(self.model))
        self._identities = identities
        return True

    def take_in(self, *, take_back: bool = True) -> bool:
        self.parameters.repair()
        self.gradient.repair()
        return self.storage.take_in(self.flat.moved() if take_back else [])

    def run(self, batch: Batch, differentiate: Differentiate | None) -> tuple[float, Any]:
        """The loss and its metrics. With nothing to `differentiate` them, there is no graph."""
        self.storage.push_weights()
        # An enclosing autocast would go on using its casts of the old weights.
        torch.clear_autocast_cache()
        parameters = self.flat.parameters
        grads = [parameter.grad for parameter in parameters]
        version = self.parameters.flat._version
        needs_graph, had_graph = differentiate is not None, torch.is_grad_enabled()

        def both_passes() -> tuple[torch.Tensor, Any]:
            loss, extras = metrics.split(self.loss(self.model, *batch.args, **batch.keywords))
            check_loss(loss, needs_graph=needs_graph)
            if differentiate is not None:
                differentiate(loss)
                self._check_unwritten(version)
            return loss, extras

        try:
            if needs_graph != had_graph:
                torch.set_grad_enabled(needs_graph)
            for parameter in parameters:
                parameter.grad = None  # as after `zero_grad()`, should the loss call backward
            loss, extras = self.guard.frozen_during(both_passes)
            if differentiate == self.backward:
                grads = []
            return float(loss.item()), extras
        finally:
            if torch.is_grad_enabled() != had_graph:
                torch.set_grad_enabled(had_graph)
            if grads:
                _give_back(parameters, grads)
            torch.clear_autocast_cache()

    def _check_unwritten(self, version: int) -> None:
        if self._is_aliased and self.parameters.flat._version != version:
            raise RuntimeError(
                "an Objective's parameters were written between its forward and backward passes, "
                "so the gradient would be wrong. Update them after the call returns, and in the "
                "loss use the model's own parameters."
            )

    def backward(self, loss: torch.Tensor) -> None:
        flat = self.flat
        reached = flat.attach_gradients()
        if _run_backward is None or loss.ndim or torch.overrides.has_torch_function_unary(loss):
            loss.backward()
        else:
            seed = self._seed
            if seed.dtype != loss.dtype or seed.device != loss.device or seed._version:
                seed = self._seed = torch.ones_like(loss)  # again, if a hook has written to it
            _run_backward(
                (loss,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True
            )
        reached |= flat.collect_gradients()
        if not reached:
            warnings.warn(
                "the loss reached none of the model's trainable parameters, so the gradient is "
                "zero. Compute it from the model that the loss function is given, not from "
                "another or from a copy.",
                RuntimeWarning,
                stacklevel=2,
            )
        self.storage.gather_gradient()

    @contextlib.contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.modules()]
        try:
            self.model.eval()
            yield
        finally:
            for module, mode in modes:
                if module.training != mode:
                    module.train(mode)  # which a module may have overridden to do more
            for module, mode in modes:
                module.training = mode


def _give_back(parameters: list[nn.Parameter], grads: list[torch.Tensor | None]) -> None:
    for parameter, grad in zip(parameters, grads, strict=True):
        if grad is None or grad.dtype == parameter.dtype:
            parameter.grad = grad


def _identities(modules: list[nn.Module]) -> list[int]:
    return [
        id(parameter)
        for module in modules
        for parameter in module._parameters.values()
        if parameter is not None and parameter.requires_grad
    ]
