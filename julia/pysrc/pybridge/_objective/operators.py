"""An Objective's Hessian, Jacobian and Gauss-Newton matrix, as Python and SciPy take them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Self

from pybridge._objective.batches import Batch
from pybridge._ownership import Scoped

if TYPE_CHECKING:
    import numpy
    import torch

    from pybridge._objective.curvature import Curvature
    from pybridge._objective.engine import Data, Engine


class Operator(Scoped):
    """A matrix known by its products, from `Objective.hessian`, `jacobian` or `gauss_newton`.

    ``A @ v`` takes a tensor of the type of `Objective.parameters`, or a real NumPy array, and
    returns the same kind. A matrix is multiplied column by column. SciPy's solvers take it as it
    is, and in Julia it arrives as a ``PyBridge.Operator``.

    It keeps the batches and dropout masks that it was made with, and a product is an error while
    the weights differ from what they were. Its graph goes with `release`, at the end of a ``with``
    block or of the `scope` that it was made in, or when nothing refers to it.
    """

    __module__ = "pybridge"
    __array_ufunc__ = None  # so that NumPy leaves `v @ A` to `__rmatmul__`

    def __init__(self, matrix: "Curvature", transposed: bool = False) -> None:
        self._held: Curvature = matrix
        self._transposed = transposed

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        rows, columns = self._held.shape
        return (columns, rows) if self._transposed else (rows, columns)

    @property
    def dtype(self) -> "numpy.dtype[numpy.generic]":
        """Its elements' type, by NumPy's name since SciPy reads it. bfloat16 gives float32."""
        import numpy

        return numpy.dtype(str(self._held.dtype).removeprefix("torch.").replace("bfloat16", "f4"))

    @property
    def T(self) -> "Operator":
        """The transpose. It shares the graph, so releasing either releases both."""
        return Operator(self._held, not self._transposed)

    @property
    def value(self) -> "torch.Tensor":
        """A copy of the flat result of a Jacobian's function, with one element for each row."""
        with self._held.engine.turns:
            if not hasattr(self._held, "value"):
                raise AttributeError(f"a {self._held.name} has no value. Only a Jacobian has.")
            return self._held.value.clone()  # type: ignore[no-any-return]

    def __matmul__(self, x: Any) -> Any:
        import numpy
        import torch

        if not isinstance(x, numpy.ndarray):
            return self._held.times(x, self._transposed)
        wide = numpy.result_type(x, self.dtype)
        given = torch.from_numpy(numpy.array(x, wide))
        return (
            self._held.times(given, self._transposed, converts=True).to("cpu", given.dtype).numpy()
        )

    def __rmatmul__(self, x: Any) -> Any:
        return (self.T @ x.T).T if getattr(x, "ndim", 1) == 2 else self.T @ x

    def matvec(self, x: Any) -> Any:
        """``self @ x``, by SciPy's name."""
        return self @ x

    def rmatvec(self, x: Any) -> Any:
        """``self.T @ x``, by SciPy's name."""
        return self.T @ x

    def to_dense(self) -> "torch.Tensor":
        """The whole matrix. One that cannot fit is a ``MemoryError``, before any of it is made."""
        matrix = self._held.dense()
        return matrix.T if self._transposed else matrix

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self._held.release()

    def __repr__(self) -> str:
        name = "transposed " * self._transposed + self._held.describe()
        return f"<pybridge.Operator: {self.shape[0]}x{self.shape[1]} {name}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Operator cannot be pickled or copied. Store its to_dense().")


def new_operator(
    engine: "Engine", kind: str, functions: tuple[Any, ...], data: "Data", keep_graph: bool | None
) -> Operator:
    from pybridge._objective import curvature, graphs  # here, since they import torch

    if not all(map(callable, functions)):
        wanted = " and ".join(["f(model, *batch)", "criterion(outputs, *batch)"][: len(functions)])
        raise TypeError(
            f"{kind} takes {wanted} before the batch, and got something that cannot be called."
        )
    if engine.weights.data.is_complex():
        raise TypeError(
            "this model has complex weights, and its curvature is then no complex matrix. Keep "
            "them as real pairs with torch.view_as_real, or use hvp."
        )
    if keep_graph not in (None, True, False):
        raise TypeError(f"keep_graph must be True, False or None, not {keep_graph!r}.")
    keeps = isinstance(data, Batch) if keep_graph is None else keep_graph
    if not keeps and isinstance(getattr(data, "batches", None), Iterator):
        raise TypeError(
            "each product goes through the batches, and an iterator gives them only once. Pass a "
            "list or a DataLoader, or keep_graph=True."
        )
    name, cls = {
        "hessian": ("Hessian", curvature.Averaged),
        "jacobian": ("Jacobian", curvature.Stacked),
        "gauss_newton": ("Gauss-Newton matrix", curvature.Averaged),
    }[kind]
    build = getattr(graphs, kind)
    return Operator(cls(engine, name, build, functions or (engine.loss,), data, keeps))
