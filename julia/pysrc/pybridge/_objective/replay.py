"""An Objective on fixed data as a deterministic function, which is what a line search assumes."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from pybridge._memory.moving import is_dense
from pybridge._memory.transfer import checksums
from pybridge._objective import curvature, undo
from pybridge._objective.batches import Batches, written_batch
from pybridge._objective.engine import Data, Engine
from pybridge._objective.point import tolerance, unrepeatable

_MOST_POINTS = 1000  # whose losses a closure remembers


class Replay:
    """Before each evaluation, it undoes what its own earlier ones did, and nothing else.

    All of them together leave the generators and the running statistics as one step would.
    """

    def __init__(self, engine: Engine, data: Data) -> None:
        self._engine = engine
        self._data = data._replace(watch=_Inputs().watch)
        self._generators: undo.SavedGenerators | None = None
        self._has_drawn = False
        self._modes: list[bool] = []
        self._found: dict[Any, undo.SavedBuffer] = {}  # the buffers that it writes, as they were
        self._left: list[int | None] = []  # and their checksums as it left them
        self._losses: dict[int, float] = {}  # by a hash of the weights' checksums
        self._count = 0

    def evaluate(self, with_gradient: bool) -> float:
        """Where the loss may not repeat, it is computed again at once.

        Two losses for one point are not enough to tell, since the user may have changed a penalty
        in between. And a line search seldom returns to a point, so batches are tried unprompted.
        """
        loss, weights = self._evaluate(with_gradient), self._engine.weights
        point, self._count = hash(tuple(checksums([weights.data]))), self._count + 1
        is_untried = self._count == 2 and isinstance(self._data, Batches)
        is_in_doubt = is_untried or not self._agree(self._losses.get(point, loss), loss)
        if is_in_doubt and not self._agree(loss, again := self._evaluate(False)):
            self._count = 1
            raise unrepeatable(f"this closure gave the two losses {loss:.7g} and {again:.7g}")
        self._losses[point] = loss
        if len(self._losses) > _MOST_POINTS:
            del self._losses[next(iter(self._losses))]
        return loss

    def _agree(self, a: float, b: float) -> bool:
        return math.isnan(a + b) or math.isclose(a, b, rel_tol=tolerance(self._engine.weights))

    def _evaluate(self, with_gradient: bool) -> float:
        with self._rewound(advance=True):
            engine = self._engine
            return (engine.differentiate if with_gradient else engine.loss_only)(self._data)

    def hvp(self, vector: torch.Tensor) -> torch.Tensor:
        with self._rewound(advance=False):
            return curvature.hvp(self._engine, vector, self._data)

    def _checksums(self) -> list[int | None]:
        return checksums(saved.current() for saved in self._found.values())

    @contextlib.contextmanager
    def _rewound(self, *, advance: bool) -> Iterator[None]:
        weights = self._engine.weights
        modules = weights.modules()
        modes = [module.training for module in modules]
        if modes != self._modes:  # it is another function now
            self._modes, self._found, self._left = modes, {}, []
        # What other steps have learnt since must outlast this evaluation.
        is_latest = self._left == self._checksums()
        buffers = undo.save_buffers(modules)
        generators = undo.SavedGenerators(weights.device, with_julias=True)
        self._generators = self._generators or generators
        self._generators.restore()
        if complaint := undo.put_back(self._found.values()):
            raise RuntimeError(complaint)
        advanced = False
        try:
            yield
            advanced = advance
        finally:
            if advanced and is_latest:
                for saved in undo.changed(filter(undo.SavedBuffer.is_persistent, buffers)):
                    self._found.setdefault((id(saved.module), saved.name), saved)
                self._left = self._checksums()
            else:
                undo.put_back(buffers)
            # Code that draws between evaluations must not be given the same numbers again.
            if self._has_drawn or not advanced:
                generators.restore()
            self._has_drawn |= advanced


class _Inputs:
    """Refuses a loss that goes on changing its batch. One that settles, as ReLU does, may run."""

    def __init__(self) -> None:
        self._left: dict[int, list[int | None]] = {}

    def watch(self, position: int, written: list[torch.Tensor]) -> None:
        sums = checksums(filter(is_dense, written))
        if sums and self._left.setdefault(position, sums) != sums:
            raise written_batch("each evaluation of this closure would see other data")
