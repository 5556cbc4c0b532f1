"""A model bound to its flat buffers, and what can be computed from it on one rank."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from pybridge import _runtime
from pybridge._objective.checks import check_loss, trainable_parameters
from pybridge._objective.flat import FlatWeights, Place
from pybridge._objective.mirror import HostMirror

Batch = tuple[Any, ...]

# Where `Tensor.backward` ends up, after checks that cost a tenth of a tiny model's step.
_run_backward = getattr(torch.autograd.graph, "_engine_run_backward", None)


class Bound:
    """All that an open engine holds, so that closing drops it in one go."""

    def __init__(
        self, model: nn.Module, loss: Callable[..., Any], staged: bool | None, spare: int
    ) -> None:
        if not callable(loss):
            raise TypeError(
                f"the loss must be a function loss(model, *batch), not a {type(loss).__name__}."
            )
        self.model = model
        self.loss = loss
        self.flat = FlatWeights(trainable_parameters(model), spare)
        if staged is None:
            staged = not _runtime.shares_memory_of(self.flat.data.device)
        self.mirror = HostMirror(self.flat) if staged else None
        self.shared = self.mirror or self.flat  # the buffers that the optimiser sees
        self._places = [
            Place(buffer, range(len(buffer)), buffer)
            for buffer in (self.shared.data, self.shared.gradient)
        ]
        self.parameters, self.gradient = (place.view for place in self._places)
        self._identities = _identities(self.modules())
        self._seed = self.flat.data.new_tensor(1)

    def modules(self) -> list[nn.Module]:
        """What `model.modules()` gives, in a fraction of its time and in no set order."""
        found = [self.model]
        seen = {id(self.model)}
        for module in found:
            for child in module._modules.values():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    found.append(child)
        return found

    def sync(self, modules: list[nn.Module]) -> None:
        identities = _identities(modules)
        if identities != self._identities:
            self.flat.follow(trainable_parameters(self.model))
            self._identities = identities
        for place, tensor in zip(self._places, (self.parameters, self.gradient), strict=True):
            if not place.holds(tensor):  # as after `obj.parameters.share_memory_()`
                tensor.data = place.fill(tensor.detach().clone())
        self.take_in_changes()
        if self.mirror:
            self.mirror.push_weights()
        # An enclosing autocast would go on using its casts of the old weights.
        torch.clear_autocast_cache()

    def take_in_changes(self) -> None:
        moved = self.flat.repair_data()
        if self.mirror:
            self.mirror.pull_weights(moved)

    def publish_gradient(self) -> None:
        if self.mirror:
            self.mirror.pull_gradient()

    def forward(self, batch: Batch) -> torch.Tensor:
        return check_loss(self.loss(self.model, *batch))

    def backward(self, loss: torch.Tensor) -> None:
        self.flat.clear_gradient()
        if _run_backward is None or loss.ndim or torch.overrides.has_torch_function_unary(loss):
            loss.backward()
        else:
            if (
                self._seed.dtype != loss.dtype
                or self._seed.device != loss.device
                or self._seed._version
            ):
                self._seed = torch.ones_like(loss)  # again, if a hook has written to it
            _run_backward(
                (loss,),
                (self._seed,),
                False,
                False,
                (),
                allow_unreachable=True,
                accumulate_grad=True,
            )
        self.flat.collect_gradient()

    def multiply_hessian(self, loss: torch.Tensor, vector: torch.Tensor, out: torch.Tensor) -> None:
        slots = list(self.flat.slots.values())
        parameters = [slot.parameter for slot in slots]
        gradients = torch.autograd.grad(loss, parameters, create_graph=True, allow_unused=True)
        out.zero_()
        # A gradient with no graph is constant, so its rows of the Hessian are zero.
        varying = [
            (gradient.to_dense(), slot.data.within(vector))
            for slot, gradient in zip(slots, gradients, strict=True)
            if gradient is not None and gradient.requires_grad
        ]
        if not varying:
            return
        outputs, directions = zip(*varying, strict=True)
        products = torch.autograd.grad(outputs, parameters, directions, allow_unused=True)
        for slot, product in zip(slots, products, strict=True):
            if product is not None:
                slot.data.within(out).copy_(product.to_dense())


def _identities(modules: list[nn.Module]) -> list[int]:
    return [
        id(parameter)
        for module in modules
        for parameter in module._parameters.values()
        if parameter is not None and parameter.requires_grad
    ]
