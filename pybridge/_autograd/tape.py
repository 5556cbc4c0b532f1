"""A torch module or function run for Julia's AD. Julia's side is `autodiff/torch_function.jl`."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

from pybridge._autograd.fingerprint import Fingerprint
from pybridge._autograd.nodes import nodes_below
from pybridge._memory.moving import is_dense

Named = dict[str, torch.Tensor]


class Tape:
    """The graph of one forward pass."""

    def __init__(self, inputs: list[Any], outputs: list[torch.Tensor], weights: list[Any]) -> None:
        self._inputs = inputs
        self._outputs = outputs
        self._weights = weights  # what Julia may write; the graph has copies of the arguments
        self._fingerprint = Fingerprint(self._weights)

    def backward(self, seeds: Sequence[torch.Tensor | None], retain: bool) -> tuple[Any, ...]:
        """The gradient of each input, or None for one that has none."""
        self._fingerprint.check(self._weights)
        seeded = [
            (output, seed.to(output).reshape(output.shape))
            for output, seed in zip(self._outputs, seeds, strict=True)
            if seed is not None and _is_smooth(output)
        ]
        leaves = [tensor for tensor in _tensors(self._inputs) if tensor.requires_grad]
        if not seeded or not leaves:
            return (None,) * len(self._inputs)
        connected = [pair for pair in seeded if pair[0].requires_grad]
        if not connected:
            raise RuntimeError(
                "the torch function's result does not depend on its inputs in torch's graph, so "
                "its gradient would be zero. Remove any detach(), no_grad() or trip through NumPy."
            )
        outputs, directions = zip(*connected, strict=True)
        found = torch.autograd.grad(outputs, leaves, directions, retain, allow_unused=True)
        gradients = {
            id(t): g.to_dense() for t, g in zip(leaves, found, strict=True) if g is not None
        }
        return tuple(gradients.get(id(value)) for value in self._inputs)


class Runner:
    """Runs a module or a function on Julia's weights, buffers and inputs."""

    def __init__(self, f: Any) -> None:
        if not callable(f):
            raise TypeError(f"expected a torch module or function, not a {type(f).__name__}.")
        self._f = f
        self._module = f if isinstance(f, nn.Module) else nn.Module()
        if any(map(nn.parameter.is_lazy, self._module.parameters())):
            raise ValueError("a lazy module has no shapes yet. Run one batch through it first.")

    def _weights(self) -> Named:
        return {name: p for name, p in self._module.named_parameters() if p.requires_grad}

    def _buffers(self) -> Named:
        persistent = self._module.state_dict().keys()
        return {name: b for name, b in self._module.named_buffers() if name in persistent}

    def weights(self) -> tuple[tuple[str, torch.Tensor], ...]:
        return tuple((name, p.detach().cpu()) for name, p in self._weights().items())

    def buffers(self) -> tuple[tuple[str, torch.Tensor], ...]:
        return tuple((name, b.detach().cpu()) for name, b in self._buffers().items())

    def is_training(self) -> bool:
        return self._module.training

    def load(self, values: Named) -> None:
        own = self._own_versions_of(values)
        with torch.no_grad():
            for name, value in values.items():
                own[name].copy_(value)

    def _own_versions_of(self, values: Named) -> Named:
        own = {**dict(self._module.named_buffers()), **dict(self._module.named_parameters())}
        for name, value in values.items():
            if name not in own:
                raise ValueError(f"the module has no {name!r}. It has {', '.join(own) or 'none'}.")
            if value.shape != own[name].shape:
                raise ValueError(
                    f"{name!r} has size {tuple(value.shape)[::-1]} in Julia, and must have "
                    f"{tuple(own[name].shape)[::-1]}: torch's axes, reversed."
                )
        return own

    def run(
        self,
        names: Sequence[str],
        values: Sequence[Any],
        buffers: Named,
        training: bool | None,
        recording: bool,
    ) -> tuple[Any, Tape | None]:
        """`values` are the weights that `names` lists, and then the arguments.

        `buffers` are updated in place. Results go to the device that the arguments came from.
        """
        inputs = [
            v.detach().requires_grad_(recording and _is_smooth(v)) if torch.is_tensor(v) else v
            for v in values
        ]
        with torch.set_grad_enabled(recording), self._in_mode(training):
            weights, args = dict(zip(names, inputs, strict=False)), inputs[len(names) :]
            result = self._call(weights, buffers, args)
        outputs = _flatten(result)
        home = next((tensor.device for tensor in _tensors(args)), "cpu")
        tape = Tape(inputs, outputs, self._exposed(weights, inputs, outputs)) if recording else None
        return _pytree.tree_map(lambda tensor: tensor.detach().to(home), _as_tuples(result)), tape

    def _exposed(
        self, weights: Named, inputs: list[Any], outputs: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        """The weights that the pass may have used, of those that Julia could come to write."""
        leaves = [node.variable for node in nodes_below(outputs) if hasattr(node, "variable")]
        own = [p for name, p in self._module.named_parameters() if name not in weights]
        skipped = set(map(id, inputs))
        # A large frozen model is not read twice more, unless it has been borrowed, which makes a
        # storage non-resizable.
        found = {
            id(t): t
            for t in (*leaves, *own)
            if id(t) not in skipped
            and is_dense(t)
            and (t.requires_grad or not t.untyped_storage().resizable())
        }
        return [*weights.values(), *found.values()]

    def _call(self, weights: Named, buffers: Named, args: list[Any]) -> Any:
        own = self._own_versions_of(weights | buffers)
        device = next((tensor.device for tensor in own.values()), None)
        # Copies, which a module may change in place as it could its own input.
        args = [a.to(device or a.device, copy=True) if torch.is_tensor(a) else a for a in args]
        if not weights and not buffers:
            return self._f(*args)
        state = {name: value.to(own[name].device) for name, value in (weights | buffers).items()}
        result = torch.func.functional_call(self._module, state, tuple(args))
        for name, buffer in buffers.items():
            if state[name] is not buffer:  # it is on a device, or the module has rebound it
                buffer.copy_(state[name].detach())
        return result

    @contextlib.contextmanager
    def _in_mode(self, training: bool | None) -> Iterator[None]:
        if training is None or training == self._module.training:
            yield  # with any submodule that the user has put in the other mode
            return
        modes = [(module, module.training) for module in self._module.modules()]
        self._module.train(training)
        try:
            yield
        finally:
            for module, mode in modes:
                module.training = mode


def _is_smooth(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def _as_tuples(result: Any) -> Any:
    return result if isinstance(result, torch.Tensor) else tuple(map(_as_tuples, result))


def _flatten(result: Any) -> list[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        return [result]
    if not isinstance(result, (tuple, list)):
        raise TypeError(
            f"the torch function returned a {type(result).__name__}. "
            "Wrap it in one that returns a tensor, or a tuple of tensors."
        )
    return list(itertools.chain.from_iterable(map(_flatten, result)))
