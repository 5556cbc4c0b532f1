"""One step of an Objective. Python's and Julia's `Objective` are both fronts for this."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from pybridge._governor.out_of_memory import is_out_of_memory, retry_on_oom
from pybridge._objective.checkpoint import BufferCheckpoint, RandomCheckpoint
from pybridge._objective.checks import check_loss, trainable_parameters
from pybridge._objective.flat import FlatWeights, Place, whole
from pybridge._objective.mirror import HostMirror

_open_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class _Bound:
    """All that an open engine holds, so that closing drops it in one go."""

    def __init__(self, model: nn.Module, loss: Callable[..., Any], staged: bool | None) -> None:
        self.model = model
        self.loss = loss
        self.flat = FlatWeights(trainable_parameters(model))
        on_host = self.flat.data.is_cpu
        if staged is False and not on_host:
            raise ValueError(
                f"a model on {self.flat.data.device} must be staged, because only host memory "
                "is shared with Julia. Leave out `staged`."
            )
        self.mirror = HostMirror(self.flat) if staged or not on_host else None
        self.host = self.mirror or self.flat
        self._places = [
            Place(buffer, range(len(buffer)), buffer)
            for buffer in (self.host.data, self.host.gradient)
        ]
        self.parameters, self.gradient = (place.view for place in self._places)
        self._identities = _identities(list(model.modules()))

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

    def evaluate(self, batch: tuple[Any, ...]) -> float:
        with torch.enable_grad():
            loss = check_loss(self.loss(self.model, *batch))
            self.flat.clear_gradient()
            # A device's backward thread could not enter Julia.
            with torch.autograd.set_multithreading_enabled(False):
                loss.backward()
        self.flat.collect_gradient()
        if self.mirror:
            self.mirror.pull_gradient()
        return float(loss.item())


def _identities(modules: list[nn.Module]) -> list[int]:
    return [
        id(parameter)
        for module in modules
        for parameter in module._parameters.values()
        if parameter is not None and parameter.requires_grad
    ]


class Engine:
    def __init__(self, model: nn.Module, loss: Callable[..., Any], staged: bool | None) -> None:
        if not callable(loss):
            raise TypeError(
                f"the loss must be a function loss(model, *batch), not a {type(loss).__name__}."
            )
        with torch.inference_mode(False):
            bound = _Bound(model, loss, staged)
            close_engines_over(  # a parameter can lie in only one flat vector
                [slot.parameter for slot in bound.flat.slots.values()],
                "this Objective was closed when a second Objective took over its model's "
                "parameters. Use the newer one; one loss function can serve several purposes.",
            )
            bound.flat.bind()
            bound.take_in_changes()
        self._state: _Bound | str = bound  # or why it is closed
        self.layout = {name: slot.span for name, slot in bound.flat.slots.items()}
        self.front: Any = None  # a weak reference to Python's Objective
        _open_engines.add(self)

    @property
    def _bound(self) -> _Bound:
        if isinstance(self._state, str):
            raise RuntimeError(self._state)
        return self._state

    @property
    def parameters(self) -> torch.Tensor:
        return self._bound.parameters

    @property
    def gradient(self) -> torch.Tensor:
        return self._bound.gradient

    def new_aliases(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The parameters and the gradient, as tensors that no user's code can move."""
        host = self._bound.host
        return whole(host.data), whole(host.gradient)

    def __call__(self, *batch: Any) -> float:
        return retry_on_oom(lambda: self._attempt(batch))

    def _attempt(self, batch: tuple[Any, ...]) -> float:
        """One try, which leaves the model as it was if it fails."""
        bound = self._bound
        modules = list(bound.model.modules())
        bound.sync(modules)
        buffers, generators = BufferCheckpoint(modules), RandomCheckpoint(bound.flat.data.device)
        try:
            return bound.evaluate(batch)
        except BaseException as error:
            buffers.restore()
            if is_out_of_memory(error):  # any other error might only recur with the same draws
                generators.restore()
            raise
        finally:
            # Now, not at the next call: by then the optimiser has stepped, and taking in what
            # the forward pass did to a weight would undo that step.
            bound.take_in_changes()
            torch.clear_autocast_cache()

    def sync(self) -> None:
        bound = self._bound
        bound.sync(list(bound.model.modules()))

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
        return f"{len(data)} parameters of {data.dtype} on {data.device}{staged}"


def close_engines_over(tensors: Iterable[torch.Tensor], reason: str) -> None:
    wanted = set(map(id, tensors))
    for engine in list(_open_engines):
        if any(id(slot.parameter) in wanted for slot in engine._bound.flat.slots.values()):
            engine.close(reason)
