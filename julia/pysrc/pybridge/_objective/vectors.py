"""The tensors through which Python uses the flat vectors. Each use calls the hooks of `Weights`."""

from typing import Any

import numpy
import torch

from pybridge import _torch_private as private
from pybridge._memory.trees import leaves
from pybridge._objective.weights import IN_PASS, Weights

_WITHOUT_VALUES = {"__get__", "__set__", "__len__", "size", "dim", "numel", "stride", "detach"}
_ESCAPES = {"data_ptr", "untyped_storage", "storage", "__dlpack__", "numpy", "__array__"}
_MOVES = {"share_memory_", "set_", "resize_", "resize_as_"}


class Vector(torch.Tensor):
    """A flat vector, or any view of one."""

    _pybridge_weights: Weights  # which Julia looks for too, on what `unguarded` gives
    _is_detached = False

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        is_data = getattr(getattr(function, "__self__", None), "__name__", "") == "data"
        if type(args[0] if args else None) is cls and name == "__set__" and is_data:
            return assign(args[0], args[1], shaped=f"a tensor of shape {tuple(args[0].shape)}")
        if name in _MOVES and type(args[0]) is cls:
            raise RuntimeError(f"{name} would cut this tensor off from the model. Use a clone().")
        ours = [x for x in leaves([*args, *kwargs.values()]) if type(x) is cls]
        with private.no_subclass_functions():
            touched = [_touched(x, name, args) for x in ours]
            for x, view in zip(ours, touched, strict=True):
                x._pybridge_weights.has_escaped |= name in _ESCAPES
                if name not in _WITHOUT_VALUES:
                    x._pybridge_weights.before_use(view)
            versions = list(map(private.version, ours))
            # A fused optimiser's kernel writes with no new version.
            is_write = name == "__setitem__" or (name.endswith("_") and "__" not in name)
            is_write = is_write and name not in ("requires_grad_", "detach_")
            targets = list(map(id, leaves([args[0] if is_write and args else kwargs.get("out")])))
            if name not in _WITHOUT_VALUES | _ESCAPES and torch.is_grad_enabled():
                args = [_in_graph(x, targets) for x in args]
                kwargs = {key: _in_graph(x, targets) for key, x in kwargs.items()}
            result = function(*args, **kwargs)
            for x, view, version in zip(ours, touched, versions, strict=True):
                if id(x) in targets or (not targets and version != private.version(x)):
                    x._pybridge_weights.after_write(view)
            if ours and name in ("numpy", "__array__") and result.base is not None:
                return guarded(result, ours[0])
            for y in result if type(result) in (tuple, list) else [result]:
                for x in ours if type(y) is torch.Tensor and y.layout is torch.strided else ():
                    if y.untyped_storage() is x.untyped_storage() and not y.grad_fn:
                        guarded(y, x)._is_detached = x._is_detached or is_data or name == "detach"
        return result

    def unguarded(self) -> Any:
        """For Julia, which calls the hooks itself."""
        with private.no_subclass_functions():
            plain: Any = self.detach()
            self._pybridge_weights.before_use(plain)
        plain._pybridge_weights = self._pybridge_weights
        return plain

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.unguarded())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, _memo: Any) -> torch.Tensor:
        return self.clone()


def _touched(x: Vector, name: str, args: Any) -> torch.Tensor:
    """So that a loop over slices of a vector does not go through all of the model for each."""
    is_indexed = name in ("__getitem__", "__setitem__") and x is args[0]
    return x[args[1]] if is_indexed and type(args[1]) in (int, slice) else x


def guarded(view: Any, like: Any) -> Any:
    """`view`, a tensor or an array on the memory of the vector `like`, with its hooks."""
    weights = like if isinstance(like, Weights) else like._pybridge_weights
    if isinstance(view, torch.Tensor):
        view.__class__, vars(view)["_pybridge_weights"] = Vector, weights
        return view
    weights.has_escaped = True
    if weights.is_copy:
        view = view.view(_Array)
        view.tensor = like.unguarded() if type(like) is Vector else like
    return view


def before_use(plain: Any, turn: int | None = None) -> None:
    plain._pybridge_weights.before_use(plain, turn)


def after_write(plain: Any, was_unseen: bool = False, has_escaped: bool = False) -> None:
    plain._pybridge_weights.has_escaped |= has_escaped
    plain._pybridge_weights.after_write(plain, was_unseen)


def assign(vector: Any, values: Any, what: str = "what is assigned", shaped: str = "") -> None:
    if not isinstance(values, torch.Tensor) or values.shape != vector.shape:
        wanted = f"a flat tensor of {vector.numel()} elements, in the order of `layout`"
        raise ValueError(f"{what} must be {shaped or wanted}.")
    if values is not vector:  # as it is in `obj.parameters -= step`
        vector.copy_(values.detach())


class Named(dict[str, torch.Tensor]):
    """Each parameter's part of a flat vector. Assigning to an entry writes to that part."""

    def __setitem__(self, name: str, values: torch.Tensor) -> None:
        shaped = f"a tensor of shape {tuple(self[name].shape)}"
        assign(self[name], values, f"what is assigned to {name!r}", shaped)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # so that stored files name nothing private


def _in_graph(x: Any, targets: list[int]) -> Any:
    """In the loss, the parameters' vector is a function of the model's, so a penalty counts."""
    if type(x) in (tuple, list):
        return type(x)(_in_graph(item, targets) for item in x)
    if type(x) is not Vector or x._is_detached or id(x) in targets:
        return x
    weights = x._pybridge_weights
    if weights.lock.value != IN_PASS or not weights.holds_parameters(x):
        return x
    some = weights.under(x)
    parameters = weights.parameters[some.start : some.stop]
    if not any(p.requires_grad for p in parameters):
        return x
    parts = weights.parts[some.start : some.stop]
    return _OfParameters.apply(x.detach(), parts, *parameters)  # type: ignore[no-untyped-call]


class _OfParameters(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, view: torch.Tensor, parts: Any, *parameters: Any) -> torch.Tensor:
        ctx.parts, ctx.device = parts, parameters[0].device
        ctx.layout = view.shape, view.stride(), view.storage_offset() - parts[0].span.start
        return view.view_as(view)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        start, stop = ctx.parts[0].span.start, ctx.parts[-1].span.stop
        flat = gradient.new_zeros(stop - start).as_strided_scatter(gradient, *ctx.layout)
        return None, None, *(x.of(flat, start).to(ctx.device, x.dtype) for x in ctx.parts)


class _Array(numpy.ndarray):
    """What `.numpy()` gives of a copied vector."""

    tensor: Any = None

    def __array_finalize__(self, parent: Any) -> None:
        self.tensor = getattr(parent, "tensor", None) if self.base is not None else None

    def _run(self, function: Any, args: Any, kwargs: Any, target: Any) -> Any:
        for x in leaves([args, kwargs]):
            if type(x) is _Array and x.tensor is not None:
                before_use(x.tensor)
        result = function(*_as_plain(args), **{key: _as_plain(x) for key, x in kwargs.items()})
        if type(target) is _Array and target.tensor is not None:
            after_write(target.tensor)
        return target if "out" in kwargs and type(target) is _Array else result

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        target = args[0] if method == "at" else kwargs.get("out", [None])[0]
        return self._run(getattr(ufunc, method), args, kwargs, target)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is numpy.copyto:
            return self._run(function, args, kwargs, args[0])
        return super().__array_function__(function, types, args, kwargs)

    def __setitem__(self, index: Any, values: Any) -> None:
        self._run(numpy.ndarray.__setitem__, (self, index, values), {}, self)

    def fill(self, value: Any) -> None:
        self[...] = value

    def __reduce_ex__(self, protocol: Any) -> Any:
        return numpy.array(self).__reduce_ex__(protocol)


def _as_plain(x: Any) -> Any:
    return (
        tuple(map(_as_plain, x))
        if type(x) is tuple
        else numpy.asarray(x)
        if type(x) is _Array
        else x
    )
