"""A torch model as a function of one flat vector."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

from pybridge import _runtime

if TYPE_CHECKING:
    import torch

    from pybridge._objective.engine import Engine


def new_engine(model: Any, loss: Any, staged: bool | None, distributed: Any) -> "Engine":
    from pybridge._objective.engine import Engine  # here, since it imports torch

    return Engine(model, loss, staged, distributed)


class Objective:
    """A torch model as a function of one flat vector, for an optimiser in either language.

    Args:
        model: Its trainable parameters, all of one dtype and on one device, move into the flat
            vector. An earlier Objective over any of them is closed.
        loss: ``loss(model, *batch)`` gives a scalar tensor.
        staged: Whether `parameters` and `gradient` are host mirrors, copied once each way at each
            call. The default is to stage a model on a device, unless Julia is running with a
            package that shares that device's memory.
        distributed: Whether ranks start from rank 0's weights and average the loss and the
            gradient, or the process group that does. The default is to do so under torchrun, or
            if ``torch.distributed`` is initialised.

    Passed to Julia, it arrives as Julia's ``Objective``. As a context manager, it closes on exit.
    """

    __module__ = "pybridge"

    def __init__(
        self,
        model: "torch.nn.Module",
        loss: "Callable[..., torch.Tensor]",
        *,
        staged: bool | None = None,
        distributed: "bool | torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        self._adopt(new_engine(model, loss, staged, distributed), None)

    def _adopt(self, engine: "Engine", twin: Any) -> None:
        # This object and its Julia twin both hold the engine, which holds neither. A cycle
        # through both heaps could never be collected.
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

    def __call__(self, *batch: Any) -> float:
        """Return the loss on `batch`, and fill `gradient`.

        If memory runs out, the step is undone and tried once more after `reclaim`.
        """
        return self._engine(*batch)

    def accumulate(
        self, batches: Iterable[Sequence[Any]], weights: Sequence[float] | None = None
    ) -> float:
        """Return the mean loss over `batches`, and fill `gradient` with the mean gradient.

        Each batch is a tuple of the loss's arguments, and only one is in memory at a time.
        `weights`, such as the batches' sizes, make the means weighted.
        """
        return self._engine.accumulate(batches, weights)

    def hvp(self, vector: "torch.Tensor", *batch: Any) -> "torch.Tensor":
        """Return the product of the loss's Hessian on `batch` with the flat `vector`.

        It leaves `gradient`, running statistics and random generators as they were.
        """
        return self._engine.hvp(vector, *batch)

    @property
    def parameters(self) -> "torch.Tensor":
        """The trainable weights, flat. Writing to it, or assigning to it, changes the model."""
        return self._engine.parameters

    @parameters.setter
    def parameters(self, values: "torch.Tensor") -> None:
        _assign(self.parameters, values)

    @property
    def gradient(self) -> "torch.Tensor":
        """The gradient of the last call, laid out as `parameters`."""
        return self._engine.gradient

    @gradient.setter
    def gradient(self, values: "torch.Tensor") -> None:
        _assign(self.gradient, values)

    @property
    def layout(self) -> dict[str, range]:
        """Each parameter's name, and its range in the flat vectors."""
        return dict(self._engine.layout)

    def sync(self) -> None:
        """Bring the model up to date with `parameters` now, as the next call would.

        A staged model needs this before it is evaluated or saved between steps.
        """
        self._engine.sync()

    def close(self) -> None:
        """Give the model ordinary weights back, and release Julia's handles."""
        self._engine.close()
        if self._twin is not None and _runtime.can_enter():
            _runtime.request("close", self._twin)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<pybridge.Objective: {self._engine.describe()}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an Objective cannot be pickled or copied. Save model.state_dict(), after sync(), "
            "and make a new Objective."
        )


def _assign(flat: "torch.Tensor", values: "torch.Tensor") -> None:
    from pybridge._objective.checks import check_flat

    if values is not flat:  # as it is in `obj.parameters -= step`
        flat.copy_(check_flat(values, flat, "what is assigned"))
