"""An Objective on fixed data as a deterministic function, which is what a line search assumes."""

import contextlib
from collections.abc import Iterator

import torch

from pybridge._autograd.fingerprint import Fingerprint
from pybridge._memory.moving import is_dense
from pybridge._objective.batches import written_batch
from pybridge._objective.buffers import Key, Saved, overwritten, put_back
from pybridge._objective.engine import Data, Engine
from pybridge._objective.generators import SavedGenerators


class Replay:
    """Before each evaluation, it undoes what its own earlier ones did, and nothing else.

    All of them together leave the generators and the running statistics as one step would.
    """

    def __init__(self, engine: Engine, data: Data) -> None:
        self._engine = engine
        self._data = data._replace(watch=_Inputs().watch)
        self._generators: SavedGenerators | None = None
        self._has_drawn = False
        self._modes: list[bool] = []
        self._found: dict[Key, Saved] = {}  # the buffers that it writes, as they were
        self._left: Fingerprint | None = None  # and as it left them

    def evaluate(self, with_gradient: bool) -> float:
        with self._rewound(advance=True):
            engine = self._engine
            return (engine.differentiate if with_gradient else engine.loss_only)(self._data)

    def hvp(self, vector: torch.Tensor) -> torch.Tensor:
        with self._rewound(advance=False):
            return self._engine.hvp(vector, self._data)

    def _written(self) -> list[torch.Tensor]:
        buffers = (saved.module._buffers.get(saved.name) for saved in self._found.values())
        return [buffer for buffer in buffers if buffer is not None]

    @contextlib.contextmanager
    def _rewound(self, *, advance: bool) -> Iterator[None]:
        bound = self._engine.bound
        modules = bound.modules()
        modes = [module.training for module in modules]
        if modes != self._modes:  # it is another function now
            self._modes, self._found, self._left = modes, {}, None
        # What other steps have learnt since must outlast this evaluation.
        is_latest = self._left is None or self._left.matches(self._written())
        buffers = self._engine.save_buffers(modules)
        generators = SavedGenerators(bound.flat.device)
        self._generators = self._generators or generators
        self._generators.restore()
        put_back(self._found.values())
        advanced = False
        try:
            yield
            advanced = advance
        finally:
            if advanced and is_latest:
                others = [saved for saved in buffers.saved if saved.key not in self._found]
                changed = overwritten(others)
                for saved in others:
                    if saved.key in changed or not saved.is_registered():
                        self._found[saved.key] = saved
                self._left = Fingerprint(self._written())
            else:
                buffers.restore()
            # Code that draws between evaluations must not be given the same numbers again.
            if self._has_drawn or not advanced:
                generators.restore()
            self._has_drawn |= advanced


class _Inputs:
    """Refuses a loss that goes on changing its batch. One that settles, as ReLU does, may run."""

    def __init__(self) -> None:
        self._left: dict[int, Fingerprint] = {}

    def watch(self, position: int, written: list[torch.Tensor]) -> None:
        written = [tensor for tensor in written if is_dense(tensor)]
        if position not in self._left:
            self._left[position] = Fingerprint(written)
        elif not self._left[position].matches(written):
            raise written_batch("each evaluation of this closure would see other data")
