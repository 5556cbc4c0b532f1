"""Products with a matrix that is made of one graph for each batch, on every rank."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

from pybridge._governor.budget import format_bytes
from pybridge._governor.readings import room_on
from pybridge._memory.trees import map_all_tensors
from pybridge._objective import graphs
from pybridge._objective.batches import Batch, Batches
from pybridge._objective.engine import Data, Engine
from pybridge._objective.graphs import Graph
from pybridge._objective.plain_forms import PlainNorms, unfused
from pybridge._objective.point import Point, all_weights, stamp_of, tolerance, unrepeatable

_NO_BATCH = Batch((), {})
_RELEASED = "this operator was released, or its scope has ended. Make a new one, or keep() it."


def hvp(engine: Engine, vector: Any, data: Data) -> torch.Tensor:
    loss = getattr(engine, "loss", None)  # A closed engine has none, and will say so.
    matrix = Averaged(engine, "Hessian", graphs.hessian, (loss,), data)
    return matrix.times(vector, converts=True)


class Curvature:
    """With no `keeps`, it is for one product, and it neither copies nor watches anything."""

    shape: tuple[int, int]

    def __init__(
        self,
        engine: Engine,
        name: str,
        build: Callable[..., Graph],
        functions: tuple[Any, ...],
        data: Data,
        keeps: bool | None = None,
    ) -> None:
        weights, lasts = engine.weights, keeps is not None
        self.name, self.dtype, self.device = name, weights.data.dtype, weights.data.device
        self.shape, self._tolerance = (weights.length, weights.length), tolerance(weights)
        self._engine, self._keeps, self._released = engine, bool(keeps), ""
        self._build = functools.partial(build, *functions, weights)
        self._data = _copy_of(data) if lasts and isinstance(data, Batch) else data
        self._kept: list[tuple[Graph, float]] = []
        with engine.turns, torch.inference_mode(False):
            with contextlib.suppress(RuntimeError):  # The first pass will say it, on every rank.
                engine.catch_up(weights.modules(), to_train=False)
            self._point = Point(weights, lasts=lasts)
            self._stamp = stamp_of(all_weights(weights.modules()))
            if lasts:
                for other in list(engine.operators):
                    other._drop_graphs_unless(self._stamp)
                self._start()
                engine.operators.add(self)

    def _start(self) -> None:
        """A first pass, so that errors come at once and later passes can be held to it."""
        raise NotImplementedError

    def _multiply(self, vectors: torch.Tensor, out: torch.Tensor, transposed: bool) -> None:
        """This rank's share of the product with each row."""
        raise NotImplementedError

    @property
    def engine(self) -> Engine:
        if self._released:
            raise RuntimeError(self._released)
        return self._engine

    def release(self, reason: str = _RELEASED) -> None:
        if not self._released:
            with self._engine.turns:
                self._released, self._kept = reason, []
                self._engine.operators.discard(self)
                del self._engine, self._build, self._data, self._point

    def describe(self) -> str:
        state = (
            (self._released and "released") or (self._keeps and "keeps its graph") or "recomputes"
        )
        return f"{self.name} of {self.dtype}, {state}"

    def _drop_graphs_unless(self, stamp: Any) -> None:
        """They are made again if the weights come back, as they do after a rejected step."""
        if stamp != self._stamp:
            self._stamp, self._kept = stamp, []

    def _run(
        self, count: int, fill: Callable[[torch.Tensor], float | None], into: Any = None
    ) -> torch.Tensor:
        """The mean over the ranks of what `fill` writes in `count` elements, at the point.

        It may return the `_mark` of its vector, on which the ranks must agree.
        """
        engine, mark = self.engine, 0.0

        def compute() -> tuple[float, None]:
            nonlocal mark
            engine.catch_up(modules := engine.weights.modules(), to_train=True)
            self._drop_graphs_unless(stamp_of(tensors := all_weights(modules)))
            self._point.check(tensors)
            with unfused(), self._point.revisited(draws=not self._kept):
                mark = fill(message[:count]) or 0.0
            return mark, None

        with engine.turns, torch.inference_mode(False):
            fits = into is not None and into.device == self.device and not engine.ranks.spare
            message = into if fits else engine.weights.data.new_empty(count + engine.ranks.spare)
            mean_mark, _ = engine.ranks.average(compute, message)
            if abs(mean_mark - mark) > 1e-4 + 1e-6 * abs(mark):
                raise ValueError(
                    "the ranks gave different vectors, so their shares make up no product. Give "
                    "the solver the same start on every rank, as by one seed."
                )
            return message[:count] if fits or into is None else into.copy_(message[:count])

    def _each(self, use: Callable[[Graph], Any]) -> Iterator[tuple[torch.Tensor, float]]:
        """Each batch's value and weight, after `use` of its graph, which must be safe to repeat."""
        engine, made = self._engine, []

        def reuse(graph: Graph, _batch: Batch) -> torch.Tensor:
            use(graph)
            return graph.value

        def build(share: float, batch: Batch) -> torch.Tensor:
            batch = _copy_of(batch) if self._keeps and batch is not self._data else batch
            with PlainNorms():
                graph = self._build(batch)
            use(graph)
            made.extend([(graph, share)] * self._keeps)
            return graph.value

        if self._kept:
            for graph, share in self._kept:
                yield engine.attempt(_NO_BATCH, functools.partial(reuse, graph)), share
            return
        for batch, share in self._data.each():
            yield engine.attempt(batch, functools.partial(build, share)), share
            del batch  # before the next is made
        self._kept = made

    def _refuse_unless(self, is_same: bool) -> None:
        if not is_same:
            self._kept = []
            raise unrepeatable(f"the function behind this {self.name} gave two values")

    def times(
        self, x: Any, transposed: bool = False, *, converts: bool = False, into: Any = None
    ) -> torch.Tensor:
        """By a vector or a matrix. If it `converts`, `x` may have another precision."""
        rows, columns = self.shape[::-1] if transposed else self.shape
        count = x.shape[1] if torch.is_tensor(x) and x.ndim == 2 and len(x) == columns else 1

        def fill(out: torch.Tensor) -> float | None:
            self._check_vector(x, columns, converts)
            plain = getattr(x, "unguarded", x.detach)().to_dense().resolve_conj()
            vectors = plain.reshape(columns, count).T.contiguous()
            self._multiply(vectors, out.view(count, rows), transposed)
            return _mark(vectors) if self._engine.ranks.size > 1 else None

        product = self._run(count * rows, fill, into).view(count, rows).T
        return product if x.ndim == 2 else product[:, 0]

    def _check_vector(self, x: Any, length: int, converts: bool) -> None:
        if not torch.is_tensor(x):
            raise TypeError(f"the vector must be a tensor, not a {type(x).__name__}.")
        if x.ndim not in (1, 2) or len(x) != length:
            raise ValueError(
                f"the vector must be a flat tensor of {length} elements, or a matrix of such "
                f"columns, and its shape is {tuple(x.shape)}."
            )
        if x.is_complex() and not self.dtype.is_complex:
            raise TypeError(
                f"the vector is complex, and the {self.name} is real. Multiply its real and its "
                "imaginary part apart."
            )
        if x.dtype != self.dtype and not converts:
            raise TypeError(
                f"the vector has {x.dtype}, and the {self.name} has {self.dtype}. Convert it with "
                f".to({self.dtype})."
            )

    def dense(self) -> torch.Tensor:
        """By its rows or by its columns, whichever are fewer."""
        (rows, columns), least = self.shape, min(self.shape)

        def check(_: torch.Tensor) -> None:
            # The matrix, its sum over batches or its copy in Julia, and the identity.
            needed = (2 * rows * columns + least**2) * self.dtype.itemsize
            if needed > (room := min(map(room_on, {self.device, torch.device("cpu")}))):
                raise MemoryError(
                    f"making this {rows}x{columns} {self.name} as a matrix needs "
                    f"{format_bytes(needed)}, and {format_bytes(room)} is free. Give the operator "
                    "itself to an iterative solver, which needs only products."
                )

        self._run(0, check)
        identity = torch.eye(least, dtype=self.dtype, device=self.device).T
        return self.times(identity, True).T if rows <= columns else self.times(identity)


class Averaged(Curvature):
    """A symmetric matrix, the weighted mean of the batches' own."""

    _loss: float | None = None

    def _start(self) -> None:
        self._run(0, lambda out: self._mean(lambda graph: self._keeps and graph.chain(), out))

    def _multiply(self, vectors: torch.Tensor, out: torch.Tensor, transposed: bool) -> None:
        self._mean(lambda graph: graph.chain().multiply(vectors, out), out)

    def _mean(self, use: Callable[[Graph], Any], out: torch.Tensor) -> None:
        is_new, is_many = not self._kept, isinstance(self._data, Batches)
        total, losses, shares = _sum_like(out) if is_many else out, [], 0.0
        for value, share in self._each(use):
            if is_many:
                total.add_(out, alpha=share)
            losses += [share * value.item()] if is_new else []
            shares += share
        if is_many:
            out.copy_(total.div_(shares))
        if is_new:
            loss, size = sum(losses) / shares, sum(map(abs, losses)) / shares
            self._loss = loss if self._loss is None else self._loss
            self._refuse_unless(not abs(loss - self._loss) > self._tolerance * size)


class Stacked(Curvature):
    """The batches' rows one below another, rank by rank, each times the root of its weight."""

    value: torch.Tensor

    def _start(self) -> None:
        ranks, parts = self._engine.ranks, []

        def collect(_: torch.Tensor) -> None:
            for value, share in self._each(lambda _graph: None):
                parts.append(value.to(self.device, self.dtype) * math.sqrt(share))

        self._run(0, collect)
        self._own = torch.cat(parts)
        self.value, self._first_row = ranks.stack(self._own)
        self.shape = len(self.value), self.shape[1]

    def release(self, reason: str = _RELEASED) -> None:
        if not self._released:
            del self._own, self.value
        super().release(reason)

    def _multiply(self, vectors: torch.Tensor, out: torch.Tensor, transposed: bool) -> None:
        is_new, is_many, done = not self._kept, isinstance(self._data, Batches), 0
        total = _sum_like(out) if is_many and transposed else out
        size = self._engine.ranks.size  # by which the ranks' sum will be divided

        def rows_of(matrix: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            return matrix[:, self._first_row + done :][:, : len(value)]

        def use(graph: Graph) -> None:
            self._refuse_unless(done + len(graph.value) <= len(self._own))
            if transposed:
                graph.chain(transposed=True).multiply(rows_of(vectors, graph.value), out)
            else:
                graph.chain().multiply(vectors, rows_of(out, graph.value))

        if size > 1:
            out.zero_()
        for value, share in self._each(use):
            root = math.sqrt(share)
            if is_new:
                old = self._own[done : done + len(value)]
                self._refuse_unless(self._is_near(value.to(old) * root, old))
            if total is not out:
                total.add_(out, alpha=root * size)
            elif root * size != 1:
                (out if transposed else rows_of(out, value)).mul_(root * size)
            done += len(value)
        self._refuse_unless(done == len(self._own))
        if total is not out:
            out.copy_(total)

    def _is_near(self, new: torch.Tensor, old: torch.Tensor) -> bool:
        return not len(old) or not (new - old).abs().max() > self._tolerance * old.abs().max()


def _mark(vectors: torch.Tensor) -> float:
    """A number that tells vectors apart by direction and length, and that rounding hardly moves."""
    flat = vectors.reshape(-1).to(torch.promote_types(vectors.dtype, torch.float32))
    length = float(flat.norm())
    return length and math.log(length) + float((flat[::2].sum() - flat[1::2].sum()).real) / length


def _sum_like(out: torch.Tensor) -> torch.Tensor:
    """Apart from `out`, so that a batch that runs out of memory can be done again."""
    return torch.zeros_like(out, dtype=torch.promote_types(out.dtype, torch.float32))


def _copy_of(batch: Batch) -> Batch:
    """Its owner may fill the same memory with the next batch."""

    def copy(x: torch.Tensor) -> torch.Tensor:
        if type(x) is not torch.Tensor or x.grad_fn:  # It may be a weight, or come from one.
            return x
        return x.detach().clone().requires_grad_(x.requires_grad)

    def own(x: Any) -> Any:
        return x.copy() if type(x) is numpy.ndarray else x

    given = tuple(map(own, batch.args)), {key: own(x) for key, x in batch.keywords.items()}
    with torch.inference_mode(False):
        return Batch(*map_all_tensors(given, copy))
