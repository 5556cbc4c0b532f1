"""A Julia function as a node of torch's graph. Julia's side is `autodiff/pullback.jl`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from pybridge import _gate
from pybridge import _torch_private as private
from pybridge._autograd.nested import TensorIndex, fill, map_leaves, put_tensors, take_tensors
from pybridge._autograd.outside import OutsideTensors, tracked
from pybridge._memory.transfer import check_unwritten, checksums
from pybridge._memory.trees import leaves

Tensors = tuple[torch.Tensor | None, ...]


def differentiable(
    f: Callable[..., Any], pullback: Callable[..., Any] | None = None, *, on_device: bool = False
) -> "JuliaOperation":
    """Make the Julia function `f` a torch operation, which autograd can differentiate once.

    `f` takes arrays and plain values, by position or by keyword, and returns arrays, numbers and
    ``nothing``. Either may be nested in tuples, vectors and dicts.

    Only tensors that are passed so can get a gradient. If `f` uses another that needs one, such as
    an object's attribute or a module's weight, the call raises TypeError.

    Args:
        f: A Julia function, as `seval` gives.
        pullback: ``pullback(dy, args...; keywords...)`` gives a tuple with one gradient for each
            argument, nested as that is, or ``nothing`` where there is none. If a keyword needs
            one, the tuple ends with a NamedTuple of those. If the pullback is left out, it comes
            from Zygote or from a ChainRulesCore ``rrule``, whichever Julia has loaded.
        on_device: Whether a tensor on a device is given as it lies, as a ``TorchArray`` or after
            ``using CUDA`` a ``CuArray``. Otherwise it is copied to the host, and results back.
    """
    return JuliaOperation(f, pullback, on_device)


class JuliaOperation:
    """What `differentiable` gives.

    It can be copied and pickled, and works under ``torch.func.grad`` and ``torch.vmap``, which
    calls it once for each sample. ``torch.compile`` breaks its graph around it.
    """

    __module__ = "pybridge"  # the name in a pickle

    def __init__(
        self, f: Callable[..., Any], pullback: Callable[..., Any] | None, on_device: bool = False
    ) -> None:
        for name, given in (("f", f), ("pullback", f if pullback is None else pullback)):
            if not callable(given):
                raise TypeError(
                    f"{name} must be a Julia function, not a {type(given).__name__}. "
                    "Make one with pybridge.seval."
                )
        self._given, self._on_device = (f, pullback), on_device
        self._forward = _gate.request("forward_for_torch", f, pullback)

    def __reduce__(self) -> tuple[Any, ...]:
        return JuliaOperation, (*self._given, self._on_device)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return _run(self._forward, args, keywords, self._on_device)


@dataclass
class _Call:
    """What the nodes of one call share. It has several runs only under `vmap`."""

    forward: Any
    inputs: Any  # the arguments and the keywords, with indices for the tensors
    has_graph: bool  # whether gradients were on
    recording: bool  # whether an argument needs one
    outline: Any = None  # of the result
    runs: list[tuple[Any, Any]] = field(default_factory=list)  # pullbacks, and inputs' checksums


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run(forward: Any, args: tuple[Any, ...], keywords: dict[str, Any], on_device: bool) -> Any:
    inputs, tensors = take_tensors((args, keywords))
    device = next((t.device for t in tensors if not t.is_cpu), torch.device("cpu"))
    has_graph = torch.is_grad_enabled()
    recording = has_graph and any(tracked(tensor) is not None for tensor in tensors)
    call = _Call(forward, inputs, has_graph, recording)
    _, *outputs = _Forward.run(call, *(x if on_device else x.cpu() for x in tensors))
    return fill(call.outline, [output.to(device) for output in outputs])


class _Node(torch.autograd.Function):
    """Julia's function knows no batch axis, so under `vmap` it gets one sample at a time."""

    @classmethod
    def run(cls, *args: Any) -> Any:
        return cls.apply(*args)  # type: ignore[no-untyped-call]

    @classmethod
    def vmap(cls, info: Any, axes: Sequence[Any], *args: Any) -> tuple[Tensors, int]:
        if not info.batch_size:
            raise ValueError(
                "vmap of a function from pybridge.differentiable needs a sample, from which to "
                "learn the result's shape. Skip the empty batch."
            )

        def sample(i: int) -> list[Any]:
            pairs = zip(args, axes, strict=True)
            return [x.select(axis, i) if isinstance(axis, int) else x for x, axis in pairs]

        results = zip(*(cls.run(*sample(i)) for i in range(info.batch_size)), strict=True)
        return tuple(None if parts[0] is None else torch.stack(parts) for parts in results), 0

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor) -> NoReturn:
        raise NotImplementedError(
            "a function from pybridge.differentiable has only a pullback, so no forward mode. "
            "Use backward, torch.func.grad, vjp or jacrev."
        )


class _Forward(_Node):
    """Its first output is the number of its run: a tensor, so that `vmap` keeps it in step."""

    @staticmethod
    def forward(call: _Call, *tensors: torch.Tensor) -> Tensors:
        # Detached, so that any tensor that Julia meets and that needs a gradient is no argument.
        given = put_tensors(call.inputs, [tensor.detach() for tensor in tensors])
        sums = checksums(_arrays(given) if call.recording else ())
        watch = OutsideTensors()
        try:
            outline, arrays, pullback = call.forward(
                call.recording, watch if call.has_graph else None, *given
            )
        finally:
            watch.stop()
        watch.check()
        if call.runs and outline != call.outline:
            raise ValueError(
                "under vmap, the Julia function gave results of different forms for two samples. "
                "Return the same containers, with the same keys, for each."
            )
        call.outline = outline
        call.runs.append((pullback, sums))
        # Copies: Julia may have returned an argument, or a buffer that it will write again.
        return torch.tensor(len(call.runs) - 1, device="cpu"), *(x.clone() for x in arrays)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call, *tensors = inputs
        ctx.save_for_backward(output[0], *tensors)

    @staticmethod
    def backward(ctx: Any, _: Any, *seeds: torch.Tensor) -> Any:
        order = _Order(ctx.call, ctx.needs_input_grad[1:])
        return None, *_Backward.run(order, *ctx.saved_tensors, *seeds)


@dataclass
class _Order:
    call: _Call
    wanted: tuple[bool, ...]  # for each tensor among its inputs


class _Backward(_Node):
    """A node of its own, so that a second derivative is an error instead of zero."""

    @staticmethod
    def forward(order: _Order, run: torch.Tensor, *values: torch.Tensor) -> Any:
        return _pull_back(order, int(run), values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor) -> NoReturn:
        raise RuntimeError(
            "a function from pybridge.differentiable has only a first derivative. "
            "For a second, write that part of the loss in torch."
        )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _pull_back(order: _Order, run: int, values: Sequence[torch.Tensor]) -> Tensors:
    call, wanted = order.call, order.wanted
    tensors, seeds = values[: len(wanted)], values[len(wanted) :]
    given = put_tensors(call.inputs, tensors)
    pullback, sums = call.runs[run]
    check_unwritten(_arrays(given), sums)
    weights = [tensor for tensor in tensors if _is_weight(tensor)]
    versions = list(map(private.version, weights))

    def position(leaf: Any) -> int | None:
        return leaf.index if isinstance(leaf, TensorIndex) and wanted[leaf.index] else None

    # Copies: a seed is often expanded, and other nodes may share it.
    dense = [seed.clone(memory_format=torch.contiguous_format) for seed in seeds]
    found: dict[int, torch.Tensor] = {}
    for i, gradient in pullback(dense, map_leaves(position, call.inputs, prune=True), *given):
        own = gradient.to(tensors[i].device, copy=True)
        found[i] = found[i] + own if i in found else own
    if versions != list(map(private.version, weights)):
        raise RuntimeError(
            "the pullback wrote to an argument that is a weight. Return a new array, and leave "
            "the arguments as they are."
        )
    return tuple(
        (found[i] if i in found else torch.zeros_like(tensor)) if wanted[i] else None
        for i, tensor in enumerate(tensors)
    )


def _arrays(args: Iterable[Any]) -> list[Any]:
    """All that Julia borrows, of any library and in any container."""
    return [x for x in leaves(list(args)) if hasattr(x, "__dlpack__") and not isinstance(x, type)]


def _is_weight(tensor: torch.Tensor) -> bool:
    base = tensor if private.base(tensor) is None else private.base(tensor)
    return bool(base.is_leaf and base.requires_grad)
