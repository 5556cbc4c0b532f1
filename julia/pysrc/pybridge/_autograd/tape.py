"""A torch module or function run for Julia's AD. Julia's side is `autodiff/torch_function.jl`."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import nn

from pybridge._autograd.nested import fill
from pybridge._autograd.nodes import nodes_below
from pybridge._autograd.outside import is_watching
from pybridge._memory.moving import is_dense
from pybridge._memory.transfer import check_unwritten, checksums
from pybridge._memory.trees import detached, map_all_tensors

Named = dict[str, torch.Tensor]

# The passes whose pullbacks have yet to run, with the tensors that lost their graphs inside an
# object of the result, such as a cache.
_cut_off: "weakref.WeakKeyDictionary[Tape, list[torch.Tensor]]" = weakref.WeakKeyDictionary()


class Tape:
    """The graph of one forward pass."""

    def __init__(
        self, inputs: list[Any], outputs: list[Any], weights: list[Any], follows: list[Any]
    ) -> None:
        self._inputs = inputs
        self._outputs = outputs
        self._weights = weights  # what Julia may write; the graph has copies of the arguments
        self._sums = checksums(weights)
        self._follows = follows  # the passes from whose objects it has taken tensors

    def handed_out(self, value: Any) -> Any:
        """A part of the result that is no tensor, with no graph inside it."""

        def cut(tensor: torch.Tensor) -> torch.Tensor:
            constant = tensor.detach()
            if tensor.requires_grad:
                _cut_off.setdefault(self, []).append(constant)
            return constant

        return map_all_tensors(value, cut)

    def backward(self, seeds: Sequence[torch.Tensor | None], retain: bool) -> list[Any]:
        """The gradient of each input, or None for one that has none."""
        check_unwritten(self._weights, self._sums)
        seeded = [
            (output, seed.to(output).reshape(output.shape))
            for output, seed in zip(self._outputs, seeds, strict=True)
            if seed is not None and torch.is_tensor(output) and _is_smooth(output)
        ]
        _cut_off.pop(self, None)
        if seeded and any((tape := earlier()) and tape in _cut_off for earlier in self._follows):
            raise RuntimeError(
                "an argument is from an object, such as a cache, that an earlier torch function "
                "returned under this gradient, and no gradient passes through an object. Make both "
                "calls in one torch function, or return the tensors themselves. If it is meant as "
                "a constant, make the earlier call in ignore_derivatives."
            )
        leaves = [tensor for tensor in _tensors(self._inputs) if tensor.requires_grad]
        if not seeded or not leaves:
            return [None] * len(self._inputs)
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
        return [gradients.get(id(x)) for x in self._inputs]


class Runner:
    """Runs a module or a function on Julia's weights, buffers and inputs."""

    def __init__(self, f: Any) -> None:
        if not callable(f):
            raise TypeError(f"expected a torch module or function, not a {type(f).__name__}.")
        self._f = f
        self._module = f if isinstance(f, nn.Module) else nn.Module()
        if any(map(nn.parameter.is_lazy, self._module.parameters())):
            raise ValueError("a lazy module has no shapes yet. Run one batch through it first.")

    def weight_names(self) -> tuple[str, ...] | None:
        """None for a function."""
        return tuple(dict(self._module.named_parameters())) if self._f is self._module else None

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
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        buffers: Named,
        training: bool | None,
        recording: bool,
    ) -> tuple[list[Any], Any, Tape | None]:
        """The result's parts, its outline, and the graph.

        `values` are the weights that `names` lists, and then what `args` and `keywords` have the
        positions of. `buffers` are updated in place. Results go to the arguments' device.
        """
        inputs = [
            v.detach().requires_grad_(recording and _is_smooth(v)) if torch.is_tensor(v) else v
            for v in values
        ]
        follows = _sources_of(values[len(names) :]) if recording and _cut_off else []
        weights, outputs = dict(zip(names, inputs, strict=False)), list[Any]()
        with torch.set_grad_enabled(recording or is_watching()), self._in_mode(training):
            result = self._call(weights, buffers, inputs, (args, keywords))
        outline = _outline(result, outputs)
        if outline == 0 and not (result is None or torch.is_tensor(outputs[0])):
            raise TypeError(
                f"the torch function returned a {type(result).__name__}. Wrap it in one that "
                "returns tensors, alone or in tuples, lists, dicts and dataclasses."
            )
        home = next((tensor.device for tensor in _tensors(inputs[len(names) :])), "cpu")
        tape = None
        if recording:
            tape = Tape(inputs, outputs, self._exposed(weights, inputs, outputs), follows)
        hand_out = tape.handed_out if tape else detached
        parts = [x.detach().to(home) if torch.is_tensor(x) else hand_out(x) for x in outputs]
        return parts, outline, tape

    def _exposed(self, weights: Named, inputs: list[Any], outputs: list[Any]) -> list[torch.Tensor]:
        """The weights that the pass may have used, of those that Julia could come to write."""
        nodes = nodes_below(_tensors(outputs))
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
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

    def _call(self, weights: Named, buffers: Named, inputs: list[Any], outline: Any) -> Any:
        own = self._own_versions_of(weights | buffers)
        device = next((tensor.device for tensor in own.values()), None)
        # Copies, which a module may change in place as it could its own input.
        copies = {
            i: x.to(device or x.device, copy=True) if torch.is_tensor(x) else x
            for i, x in enumerate(inputs[len(weights) :], len(weights))
        }
        args, keywords = fill(outline, copies)
        if not weights and not buffers:
            return self._f(*args, **keywords)
        state = {name: value.to(own[name].device) for name, value in (weights | buffers).items()}
        result = torch.func.functional_call(self._module, state, args, keywords)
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


def _sources_of(values: Sequence[Any]) -> list[weakref.ref[Tape]]:
    """The passes in `_cut_off` that `values` have a tensor of."""
    given: dict[int, torch.Tensor] = {}
    map_all_tensors(list(values), lambda tensor: given.setdefault(id(tensor), tensor))
    return [weakref.ref(tape) for tape, cut in _cut_off.items() if given.keys() & map(id, cut)]


def _is_smooth(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def _outline(result: Any, parts: list[Any]) -> Any:
    """`result` with the position of each part, which is added to `parts`, in its place."""
    if isinstance(result, (tuple, list)):
        return tuple(_outline(item, parts) for item in result)
    if dataclasses.is_dataclass(result) and not isinstance(result, type):
        fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
        fields |= result if isinstance(result, Mapping) else {}
        return [[name for name, x in fields.items() if x is not None], _outline(fields, parts)]
    if isinstance(result, Mapping):
        return {key: _outline(item, parts) for key, item in result.items()}
    # As a tensor with no graph, so that asking for its gradient is an error.
    is_numeric = isinstance(result, (float, complex, numpy.ndarray, numpy.inexact))
    parts.append(torch.from_numpy(numpy.array(result)) if is_numeric else result)
    return len(parts) - 1
