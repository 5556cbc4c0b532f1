"""A torch model as a function of one flat vector."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

from pybridge import _gate
from pybridge._calls import JuliaValue
from pybridge._objective.batches import Batches, data_of
from pybridge._objective.operators import Operator, new_operator

if TYPE_CHECKING:
    import torch

    from pybridge._objective.engine import Engine


def _for_python(f: Any) -> Any:
    return _gate.request("loss_for_python", f) if isinstance(f, JuliaValue) else f


class Objective:
    """A torch model as a function of one flat vector, for an optimiser in either language.

    Args:
        model: Its trainable parameters, all on one device, make up the flat vector. An earlier
            Objective over any of them is closed.
        loss: ``loss(model, *batch, **keywords)`` gives a scalar tensor, or ``(tensor, metrics)``.
        dtype: The type of `parameters` and `gradient`. If the model has others, the vectors are a
            master copy, and the model keeps its own types. The default is the narrowest that
            holds every parameter, which for mixed precision is float32.
        staged: Whether `parameters` and `gradient` are copies on the host, which are kept in step
            with the model. The default is to stage a model on a device, unless Julia is running
            with a package that shares that device's memory.
        distributed: Whether ranks start from rank 0's weights and average the loss and the
            gradient, or the process group that does. The default is to do so under torchrun, or
            if ``torch.distributed`` is initialised.
        on_device: Whether Julia gets `parameters` and `gradient` as ``TorchArray``s where the
            model is, the CPU too, so that its arithmetic on them runs as torch's kernels.

    In place of a batch, every call takes `batches` and `weights`, as `accumulate` does.

    The loss may take derivatives itself. Where torch's fused norms would then give a wrong
    gradient, they run in plain forms, and the first call that needs those runs the loss twice.

    Passed to Julia, it arrives as Julia's ``Objective``. As a context manager, it closes on exit.
    """

    __module__ = "pybridge"

    def __init__(
        self,
        model: "torch.nn.Module",
        loss: Callable[..., Any],
        *,
        dtype: "torch.dtype | None" = None,
        staged: bool | None = None,
        distributed: "bool | torch.distributed.ProcessGroup | None" = None,
        on_device: bool = False,
    ) -> None:
        from pybridge._objective.engine import Engine  # here, since it imports torch

        self._adopt(Engine(model, _for_python(loss), staged, distributed, dtype, on_device), None)

    def _adopt(self, engine: "Engine", twin: Any) -> None:
        # `twin` is the `Twin` of `from_python.jl`, which says who holds whom.
        self._engine = engine
        self._twin = twin
        engine.front = weakref.ref(self)

    @classmethod
    def _around(cls, engine: "Engine", twin: Any) -> "Objective":
        existing: Objective | None = engine.front and engine.front()
        if existing is None:
            existing = cls.__new__(cls)
            existing._adopt(engine, twin)
        return existing

    def _for_julia(self) -> Any:
        """Always the same twin, so that the handles are the same at every call."""
        if self._twin is None:
            with self._engine.turns:
                self._twin = self._twin or _gate.request("objective_around", self._engine)
        return self._twin

    def __call__(self, /, *batch: Any, **keywords: Any) -> float:
        """Return the loss on `batch`, and fill `gradient`. Keywords go to the loss.

        If memory runs out, the step is undone and tried once more after `reclaim`.
        """
        return self._engine.differentiate(data_of(batch, keywords))

    def evaluate(self, /, *batch: Any, **keywords: Any) -> float:
        """Return the loss on `batch` in eval mode, with the weights frozen.

        It sets `metrics`, and leaves `gradient`, the buffers and each module's mode as they were.
        """
        return self._engine.evaluate(data_of(batch, keywords))

    def accumulate(
        self,
        /,
        batches: Iterable[Sequence[Any] | Mapping[str, Any]],
        weights: Sequence[float] | None = None,
        **keywords: Any,
    ) -> float:
        """Return the mean loss over `batches`, and fill `gradient` with the mean gradient.

        Each batch is a tuple of the loss's arguments or a dict of its keywords, and only one is in
        memory at a time. `weights`, such as the batches' sizes, make the means weighted.
        """
        return self._engine.differentiate(Batches(batches, weights, keywords))

    def hvp(self, /, vector: "torch.Tensor", *batch: Any, **keywords: Any) -> "torch.Tensor":
        """Return the product of the loss's Hessian on `batch` with the flat `vector`.

        It leaves `gradient`, running statistics and random generators as they were.
        """
        from pybridge._objective.curvature import hvp

        return hvp(self._engine, vector, data_of(batch, keywords))

    def hessian(self, /, *batch: Any, keep_graph: bool | None = None, **keywords: Any) -> Operator:
        """The loss's Hessian on `batch` at the present weights, or its mean over `batches`.

        On one batch the operator keeps its graph. Over `batches` each product computes them again,
        in the memory of one. `keep_graph` overrides either.
        """
        return self._operator("hessian", (), batch, keywords, keep_graph)

    def jacobian(
        self, f: Callable[..., Any], /, *batch: Any, keep_graph: bool | None = None, **keywords: Any
    ) -> Operator:
        """The Jacobian of the flattened ``f(model, *batch)`` with respect to `parameters`.

        `keep_graph` is as for `hessian`.

        Over `batches`, and over ranks, the rows are stacked. `weights` scale each batch's rows by
        their square roots, as weighted least squares needs.
        """
        return self._operator("jacobian", (f,), batch, keywords, keep_graph)

    def gauss_newton(
        self,
        f: Callable[..., Any],
        criterion: Callable[..., Any],
        /,
        *batch: Any,
        keep_graph: bool | None = None,
        **keywords: Any,
    ) -> Operator:
        """JᵀHJ, where J is the Jacobian of ``outputs = f(model, *batch)``.

        H is the Hessian of ``criterion(outputs, *batch)`` with respect to the outputs.
        `keep_graph` is as for `hessian`.
        """
        return self._operator("gauss_newton", (f, criterion), batch, keywords, keep_graph)

    def _operator(
        self, kind: str, functions: Any, batch: Any, keywords: Any, keeps: Any
    ) -> Operator:
        functions, data = tuple(map(_for_python, functions)), data_of(batch, keywords)
        return new_operator(self._engine, kind, functions, data, keeps)._in_scope()

    @property
    def parameters(self) -> "torch.Tensor":
        """The trainable weights, flat. Writing to it, or assigning to it, changes the model."""
        return self._engine.vector(gradient=False)

    @parameters.setter
    def parameters(self, values: "torch.Tensor") -> None:
        self._engine.assign(values, gradient=False)

    @property
    def gradient(self) -> "torch.Tensor":
        """The gradient of the last call, laid out as `parameters`."""
        return self._engine.vector(gradient=True)

    @gradient.setter
    def gradient(self, values: "torch.Tensor") -> None:
        self._engine.assign(values, gradient=True)

    @property
    def named_parameters(self) -> "dict[str, torch.Tensor]":
        """Each parameter's part of `parameters`, in its own shape, by torch's name."""
        return self._engine.named(gradient=False)

    @property
    def named_gradients(self) -> "dict[str, torch.Tensor]":
        """Each parameter's part of `gradient`, in its own shape, by torch's name."""
        return self._engine.named(gradient=True)

    @property
    def metrics(self) -> Any:
        """What the loss returned beside its value in the last call, or None.

        Its tensors are detached and on the host, and those of rank 0 are numbers. After
        `accumulate`, each number is the mean over the batches.
        """
        return self._engine.metrics

    @property
    def layout(self) -> dict[str, range]:
        """Each parameter's name, and its range in the flat vectors."""
        return dict(self._engine.layout)

    def sync(self) -> None:
        """Give the model what was written to `parameters` through a raw pointer.

        Every other write reaches the model on its own.
        """
        self._engine.sync()

    def close(self) -> None:
        """Give the model ordinary weights back, and release Julia's handles."""
        self._engine.close()
        if self._twin is not None and _gate.can_enter():
            _gate.request("release!", self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<pybridge.Objective: {self._engine.describe()}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an Objective cannot be pickled or copied. Save model.state_dict(), and make a new one."
        )
