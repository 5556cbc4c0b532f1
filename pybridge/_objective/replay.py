"""An Objective on one batch as a deterministic function, which is what a line search assumes."""

import contextlib
from collections.abc import Iterator

import torch

from pybridge._objective.bound import Batch
from pybridge._objective.checkpoint import BufferCheckpoint, RandomCheckpoint
from pybridge._objective.engine import Engine


class Replay:
    """Every evaluation starts from the random state and the buffers that the first one found.

    All of them together leave the generators and the running statistics as one step would.
    """

    def __init__(self, engine: Engine, batch: Batch) -> None:
        self._engine = engine
        self._batch = batch
        self._start: tuple[BufferCheckpoint, RandomCheckpoint] | None = None
        self._has_drawn = False

    def evaluate(self, with_gradient: bool) -> float:
        with self._rewound(advance=True):
            if with_gradient:
                return self._engine(*self._batch)
            return self._engine.loss_only(self._batch)

    def hvp(self, vector: torch.Tensor) -> torch.Tensor:
        with self._rewound(advance=False):
            return self._engine.hvp(vector, *self._batch)

    @contextlib.contextmanager
    def _rewound(self, *, advance: bool) -> Iterator[None]:
        bound = self._engine.bound
        buffers = BufferCheckpoint(bound.modules())
        generators = RandomCheckpoint(bound.flat.data.device)
        self._start = self._start or (buffers, generators)
        for checkpoint in self._start:
            checkpoint.restore()
        advanced = False
        try:
            yield
            advanced = advance
        finally:
            if not advanced:
                buffers.restore()
            # Code that draws between evaluations must not be given the same numbers again.
            if self._has_drawn or not advanced:
                generators.restore()
            self._has_drawn |= advanced
