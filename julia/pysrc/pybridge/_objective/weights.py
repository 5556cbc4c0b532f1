"""A model's trainable weights as two flat vectors, and the one rule that keeps them in step.

The model is the truth. Whatever uses a vector first calls `before_use`, which takes in what torch
has done to the weights and their `.grad`. Whatever writes to one calls `after_write` before other
Python code can run, which puts that in the model. `vectors.py` makes those calls for Python, and
`julia/src/ownership/watch.jl` for Julia. `aliased.py` and `copied.py` do the moving.
"""

import bisect
import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from pybridge import _torch_private as private
from pybridge._memory.moving import check_memory, reach

# Whether the parameters may be written, as `throw_locked` in `watch.jl` numbers it.
OPEN, IN_PASS, RETIRED = range(3)

SUPERSEDED = (
    "this Objective was closed when a second Objective took over its model's parameters. "
    "Use the newer one; one loss function can serve several purposes."
)
WRITTEN_IN_PASS = (
    "an Objective's parameters were written between its forward and backward passes, so the "
    "gradient would be wrong. Update them after the call returns."
)

_owners: "weakref.WeakValueDictionary[int, Weights]" = weakref.WeakValueDictionary()


class ModelChanged(RuntimeError):
    def __str__(self) -> str:
        return (
            "the model's trainable parameters changed after this Objective was made: "
            f"{self.args[0]}. Undo that, or make a new Objective."
        )


class Part(NamedTuple):
    """Where one parameter lies in a flat vector."""

    name: str
    span: range
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    def of(self, vector: torch.Tensor, start: int = 0) -> torch.Tensor:
        """Its view of a contiguous `vector` that begins at element `start`."""
        piece = vector[self.span.start - start : self.span.stop - start]
        return piece.as_strided(self.shape, self.strides)

    def of_each(self, vectors: torch.Tensor) -> torch.Tensor:
        """The same of a contiguous vector, or of each contiguous row of a matrix."""
        shape, strides = vectors.shape[:-1] + self.shape, vectors.stride()[:-1] + self.strides
        return vectors.as_strided(shape, strides, vectors.storage_offset() + self.span.start)


def parts_of(trainable: dict[str, nn.Parameter]) -> list[Part]:
    parts, start = [], 0
    for name, p in trainable.items():
        # Dense strides in the same order, so that channels-last stays channels-last.
        strides = torch.empty_like(p, device="meta").stride()
        parts.append(
            Part(name, range(start, start := start + p.numel()), p.shape, strides, p.dtype)
        )
    return parts


def close_objectives_over(tensors: Iterable[torch.Tensor], reason: str) -> None:
    for tensor in tensors:
        if (weights := _owners.get(id(tensor))) is not None:
            weights.close(reason, RETIRED)


class Weights:
    """It outlives its Objective for as long as a vector does, so that no write to one is lost."""

    data: torch.Tensor
    gradient: torch.Tensor
    message: torch.Tensor  # the gradient, and then the elements that ranks add to it
    is_copy = False
    sums_in_grad = False  # whether micro-batches' gradients are best added up in `.grad`

    def __init__(self, model: nn.Module, trainable: dict[str, nn.Parameter]) -> None:
        # Weakly: Julia holds the vectors for Python's Objective, to which the model may refer.
        self.model: Callable[[], Any] = weakref.ref(model)
        self.parts = parts_of(trainable)
        self.parameters: list[nn.Parameter] = []
        self._seen: list[int] = []
        self.adopt(list(trainable.values()))
        self.device = self.parameters[0].device
        self.length, self.everything = self.parts[-1].span.stop, range(len(self.parts))
        self.lock = ctypes.c_uint8(OPEN)  # Julia's own byte, once Julia has the vectors
        self.closed: str | None = None  # or why it is
        self.on_close: Callable[[], Callable[[], None] | None] = lambda: None  # a weak method
        self.has_escaped = False  # whether something that calls no hook has the vectors' memory
        self._turn: int | None = None  # of Julia's, in which the vectors were last brought up
        self._is_behind = False

    # What a subclass does. `some` are positions in `parts`.

    def take_in(self, some: range) -> bool:
        """Bring the weights and `.grad`s to the vectors. Says whether torch had changed any."""
        raise NotImplementedError

    def put_out(self, some: range, *, gradient: bool) -> None:
        """Bring one vector to the weights, or to their `.grad`s."""
        raise NotImplementedError

    def start_gradient(self) -> None:
        """Before a forward pass, once each `.grad` is None."""

    def before_backward(self) -> None:
        pass

    def after_backward(self) -> bool:
        """Says whether any parameter got a gradient."""
        raise NotImplementedError

    def let_go(self) -> None:
        """Leave the model with ordinary weights."""

    # The rule

    def before_use(self, view: torch.Tensor, turn: int | None = None) -> None:
        """`view` is of either vector. Julia asks again in the same `turn` for each handle."""
        if self.closed or self.lock.value or (turn is not None and turn == self._turn):
            return
        some = self.under(view)
        self._turn = turn if some == self.everything else None
        try:
            self._follow_some(some)
            self.take_in(some)
            self._is_behind = False
        except (ModelChanged, ValueError):  # It may yet be put back, so only a write is an error.
            self._is_behind = True

    def after_write(self, view: torch.Tensor, was_unseen: bool = False) -> None:
        """A write that `was_unseen` had no `before_use`, as one of a single element may not."""
        is_gradient = not self.holds_parameters(view)
        if self.lock.value == RETIRED and not is_gradient:
            raise RuntimeError(f"this write reached no model: {self.closed}")
        if self.closed or (self.lock.value and is_gradient):
            return
        some, is_late = self.under(view), was_unseen or self._is_behind
        if is_late and not self.lock.value:
            self.follow(self.modules())
            is_late = self.take_in(some)
        self.put_out(some, gradient=is_gradient)
        torch.clear_autocast_cache()
        if self.lock.value:
            raise RuntimeError(WRITTEN_IN_PASS)
        if is_late:
            raise RuntimeError(
                "torch changed a weight or a .grad, and Julia then wrote single elements of the "
                "Objective's vector without having seen that. torch's values stand. Loop over "
                "eachindex(x), or read obj.parameters again, on the thread that calls Python."
            )

    def sync(self) -> None:
        """For writes that called no hook. Where torch has changed a weight too, torch's wins."""
        self.follow(self.modules())
        self.take_in(self.everything)
        self.put_out(self.everything, gradient=False)
        torch.clear_autocast_cache()

    def holds_parameters(self, view: torch.Tensor) -> bool:
        return view.untyped_storage().data_ptr() == self._address

    def under(self, view: torch.Tensor) -> range:
        """The parts that `view` may touch."""
        if view.numel() >= self.length:
            return self.everything
        size = self.data.element_size()
        start = int(view.storage_offset()) * view.element_size() // size
        stop = start - -reach(view) // size
        first = bisect.bisect_right(self.parts, start, key=lambda part: part.span.stop)
        return range(first, bisect.bisect_left(self.parts, stop, key=lambda p: p.span.start))

    # Following the model's Parameter objects

    def modules(self) -> list[nn.Module]:
        """What `model.modules()` gives, in a fraction of its time, with parents first."""
        model = self.model()
        found, seen = [] if model is None else [model], {id(model), id(None)}
        for module in found:
            for child in private.children(module).values():
                if id(child) not in seen:
                    seen.add(id(child))
                    found.append(child)
        return found

    def follow(self, modules: list[nn.Module], *, to_train: bool = False) -> None:
        """Find each part's Parameter, which may have been replaced, or renamed as by pruning."""
        found = [p for m in modules for p in private.own_parameters(m).values() if p is not None]
        seen = [id(p) + p.requires_grad for p in found]
        if seen == self._seen or not modules:
            return
        named, present = dict(modules[0].named_parameters()), set(map(id, found))
        current = [named.get(x.name, p) for x, p in zip(self.parts, self.parameters, strict=True)]
        ours = {id(p): part.name for part, p in zip(self.parts, current, strict=True)}
        odd = {ours[key] for key in ours.keys() - present}
        odd |= {part.name for part in self.parts} - set(ours.values())
        frozen = {name for name, p in named.items() if p.requires_grad != (id(p) in ours)}
        if odd or (frozen and to_train):
            names = ", ".join(sorted(odd | frozen))
            raise ModelChanged(f"these were added, removed, tied, frozen or unfrozen: {names}")
        replaced = [
            pair for pair in zip(self.parameters, current, strict=True) if pair[0] is not pair[1]
        ]
        if replaced:
            self.adopt(current)
        for old, new in replaced:  # The optimiser has yet to use that gradient.
            grad, old.grad = old.grad, None if id(old) not in ours else old.grad
            with contextlib.suppress(RuntimeError):  # It does not fit, which `check_fit` will say.
                new.grad = grad if new.grad is None else new.grad
        self._seen = self._seen if frozen else seen

    def _follow_some(self, some: range) -> None:
        """A loop over the named parts would otherwise walk the whole model for each."""
        model = self.model()
        with contextlib.suppress(AttributeError):
            found = (model.get_parameter(self.parts[i].name) is self.parameters[i] for i in some)
            if some != self.everything and all(found):
                return
        self.follow(self.modules())

    def adopt(self, parameters: list[nn.Parameter]) -> None:
        """Take them over from any other Objective."""
        for parameter in self.parameters:
            if _owners.get(id(parameter)) is self:
                del _owners[id(parameter)]
        close_objectives_over(parameters, SUPERSEDED)
        self.parameters, self._seen = parameters, []
        _owners.update(dict.fromkeys(map(id, parameters), self))

    def check_fit(self, some: Iterable[int]) -> None:
        for i in some:
            part, p = self.parts[i], self.parameters[i]
            for trait, old in (
                ("dtype", part.dtype),
                ("device", self.device),
                ("shape", part.shape),
            ):
                if (new := getattr(p, trait)) != old:
                    raise ModelChanged(f"the {trait} of {part.name!r} went from {old} to {new}")
            check_memory(p, repr(part.name))

    def keep_vectors(self, data: torch.Tensor, message: torch.Tensor) -> None:
        self.data, self.message, self.gradient = data, message, message[: self.length]
        self._address = data.untyped_storage().data_ptr()

    def close(self, reason: str, lock: int = OPEN) -> None:
        if self.closed:
            return
        if self.has_escaped:
            with contextlib.suppress(ModelChanged):
                self.sync()
        for parameter in self.parameters:
            parameter.grad = None
        with torch.inference_mode(False):
            self.let_go()
        self.adopt([])
        self.closed, self.lock.value = reason, lock
        del self.data, self.gradient, self.message
        if drop := self.on_close():
            drop()
