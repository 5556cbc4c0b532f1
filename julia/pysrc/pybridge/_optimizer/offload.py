"""Bringing each parameter to its update: where it lies, or through the host if it is out of reach.

Those on a device are updated a bucket later than they are given, but always in the same order, so
that a rule which counts or draws gets the same result in every mode.
"""

import bisect
import contextlib
import dataclasses
import itertools
from typing import Any, Self

import torch

from pybridge import _gate
from pybridge._governor.pressure import unchecked
from pybridge._kernels.compact import BLOCK, scales_shape
from pybridge._memory.moving import check_memory, is_dense, reach
from pybridge._memory.pipeline import Piece, Pipeline, has_streams
from pybridge._optimizer.nesting import State
from pybridge._optimizer.states import SCALES, OpenState, is_blank, scales_key
from pybridge._optimizer.stepper import Arguments, Step

Members = dict[int, list[torch.Tensor]]  # by the number of their group

# In backward, a gradient is freed once its bucket has arrived. A small model's buckets are filled
# only to this share of its weights and gradients, or they would hold all of its gradients at once.
_SHARE, _LEAST_BYTES = 16, 2**18


@dataclasses.dataclass(eq=False)
class _Trip:
    """One parameter on its way through the host."""

    step: Step
    group: int
    parameter: torch.Tensor
    only_starts: bool
    is_by_pieces: bool = False
    copies: list[torch.Tensor] = dataclasses.field(default_factory=list)  # whole, on the host

    def way(self) -> tuple[Step, bool, bool]:
        return self.step, self.only_starts, self.is_by_pieces


class Offload:
    """A context manager, at whose end all that it was given has been updated, unless a rule failed.

    The optimisers of one backward pass share one, and so one ring.
    """

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._pipeline: Pipeline | None = None
        self._spans: list[tuple[int, int]] = []  # of the weights that have entered it, in order
        self._is_away: dict[torch.device, bool] = {}
        self._partial: set[_Trip] = set()  # of whose pieces only some have taken the step

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.finish()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def start(self, step: Step, members: Members) -> None:
        """Make the first state of those that have none, if the rule can without taking a step."""
        for some in members.values():
            step.note_new(some)
        if not step.stepper.starts_ahead:
            return
        new = {n: [p for p in some if is_blank(step.state.get(p))] for n, some in members.items()}
        if any(new.values()):
            self._give(step, new, only_starts=True)
            self.finish()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def update(self, step: Step, members: Members) -> None:
        """They must have been started. On return, their gradients may be dropped."""
        # Autograd cannot see Julia's write, so a graph made before it would go unchallenged.
        torch.autograd.graph.increment_version([p for some in members.values() for p in some])
        if step.stepper.role != "together" or not any(members.values()):
            self._give(step, members, only_starts=False)
            return
        for number, some in members.items():
            if some:
                self._give(step, {number: some}, only_starts=False)

    def finish(self) -> None:
        if self._pipeline is not None:
            self._flush()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _flush(self) -> None:
        assert self._pipeline
        with self._stack:
            self._pipeline.flush()

    def _give(self, step: Step, members: Members, *, only_starts: bool) -> None:
        groups, parameters = list[int](), list[torch.Tensor]()

        def run_where_they_lie() -> None:
            self.finish()
            gradients = [p.grad for p in parameters] if step.is_step(only_starts) else parameters
            states = [step.state[p] for p in parameters]
            given = Arguments(groups, parameters, parameters, gradients, states)
            step.run(given, only_starts=only_starts)

        stays = step.on_device or step.stepper.role == "together"
        for number, some in members.items():
            for parameter in some:
                if stays or parameter.is_cpu or not self._needs_trip(parameter):
                    groups.append(number)
                    parameters.append(parameter)
                    continue
                if parameters:
                    run_where_they_lie()
                    groups, parameters = [], []
                self._fetch(_Trip(step, number, parameter, only_starts))
        if parameters or not any(members.values()):  # Even then, a wrong option is an error.
            run_where_they_lie()

    def _needs_trip(self, parameter: torch.Tensor) -> bool:
        if (device := parameter.device) not in self._is_away:
            self._is_away[device] = has_streams(device) and not _gate.shares_memory_of(device)
        return self._is_away[device] and is_dense(parameter)

    def _fetch(self, trip: _Trip) -> None:
        step, parameter = trip.step, trip.parameter
        check_memory(parameter, "a parameter")
        tensors, limit = [parameter.detach()], None
        if step.is_step(trip.only_starts):
            assert parameter.grad is not None
            tensors.append(parameter.grad.detach().to_dense())
            check_memory(tensors[-1], "a gradient")
            # The pieces of any other tensor may end inside a block.
            has_blocks = not step.stepper.bits.state or all(x.is_contiguous() for x in tensors)
            trip.is_by_pieces = step.stepper.is_elementwise and has_blocks
        if step.in_backward:
            whole = step.elements() * sum(x.itemsize for x in tensors)
            limit = max(whole // _SHARE, _LEAST_BYTES)
        pipeline = self._pipeline_for(parameter)
        try:
            pipeline.fetch(trip, tensors, limit)
        except BaseException:
            with self._stack:
                raise

    def _pipeline_for(self, parameter: torch.Tensor) -> Pipeline:
        """If two parameters share memory, the second must see the first one's update."""
        span = parameter.data_ptr(), parameter.data_ptr() + reach(parameter)
        place = bisect.bisect(self._spans, span)
        near = self._spans[max(place - 1, 0) : place + 1]
        is_shared = any(start < span[1] and span[0] < stop for start, stop in near)
        if self._pipeline is None or self._pipeline.device != parameter.device or is_shared:
            self.finish()
            self._pipeline = self._stack.enter_context(Pipeline(parameter.device, self._receive))
            self._stack.callback(self._forget_pipeline)
        self._spans.insert(place, span)
        return self._pipeline

    def _forget_pipeline(self) -> None:
        for trip in self._partial:
            trip.step.torn.append(trip.parameter)
        self._pipeline, self._partial, self._spans = None, set(), []

    def _receive(self, pieces: list[Piece]) -> None:
        for way, some in itertools.groupby(pieces, lambda x: x.owner.way()):
            step, only_starts, is_by_pieces = way
            if is_by_pieces:
                self._update_pieces(step, list(some))
            else:
                self._update_whole(step, list(some), only_starts)

    def _update_whole(self, step: Step, pieces: list[Piece], only_starts: bool) -> None:
        """The rule gets copies, since it may keep them and a bucket is soon used again."""
        trips = []
        for trip, span, _, on_host in pieces:
            if not span.start:
                trip.copies = [x.new_empty(trip.parameter.shape) for x in on_host]
            for copy, values in zip(trip.copies, on_host, strict=True):
                copy.view(-1)[span].copy_(values.view(-1))
            if span.stop == trip.parameter.numel():
                trips.append(trip)
        states, count = [step.state[trip.parameter] for trip in trips], len(step.updated)
        try:
            if trips:
                given = _arguments(trips, [trip.copies for trip in trips], states)
                step.run(given, only_starts=only_starts, are_copies=True)
        finally:
            assert self._pipeline
            for trip in trips[: len(step.updated) - count]:
                self._pipeline.send(trip.parameter.detach(), trip.copies[0])
            for trip in trips:
                trip.copies = []

    def _update_pieces(self, step: Step, pieces: list[Piece]) -> None:
        """A rule that treats each element alike updates the bucket itself."""
        pieces.sort(key=lambda piece: piece.owner.group)  # so that each is traced once
        trips: list[_Trip] = [piece.owner for piece in pieces]
        received = [_state_of(piece, step.state[piece.owner.parameter]) for piece in pieces]
        states, count = list(map(dict, received)), len(step.updated)
        try:
            with unchecked:
                step.run(_arguments(trips, [x.on_host for x in pieces], states), are_copies=True)
        finally:
            assert self._pipeline
            after, done = set(step.updated[count:]), []
            del step.updated[count:]
            for piece, before, state in zip(pieces, received, states, strict=True):
                if piece.owner.parameter in after:
                    done.append(piece)
                    self._keep_state(piece, before, state)
            self._pipeline.send_back(done)

    def _keep_state(self, piece: Piece, before: State, state: State) -> None:
        """A number, such as a count of steps, changes with the parameter's last piece."""
        trip: _Trip = piece.owner
        is_last = piece.span.stop == trip.parameter.numel()
        for key, value in state.items():
            if not (torch.is_tensor(value) and torch.is_tensor(before.get(key))):
                if is_last:
                    trip.step.state[trip.parameter][key] = value
            elif value is not before[key]:
                before[key].copy_(value)
        if is_last:
            self._partial.discard(trip)
            trip.step.updated.append(trip.parameter)
        else:
            self._partial.add(trip)


def _arguments(trips: list[_Trip], tensors: list[list[Any]], states: list[State]) -> Arguments:
    groups, parameters = [trip.group for trip in trips], [trip.parameter for trip in trips]
    return Arguments(groups, parameters, [x[0] for x in tensors], [x[-1] for x in tensors], states)


def _state_of(piece: Piece, state: State) -> State:
    """Views of the arrays' own part. It is on the host and packed, wherever it was loaded."""
    trip: _Trip = piece.owner
    if any(bits := trip.step.stepper.bits) and not piece.span.start:
        whole = OpenState(state, trip.parameter, piece.on_host[0].device, bits, is_step=False)
        try:
            whole.settle()
        finally:
            whole.close()
    part, shape = dict(state), piece.on_host[0].shape
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            state[key] = value = value.cpu().contiguous()
            if key.startswith(SCALES):
                blocks = slice(piece.span.start // BLOCK, -(-piece.span.stop // BLOCK))
                part[key] = value.view(-1)[blocks].view(scales_shape(shape, is_sharded=False))
            else:
                more = (1,) * (scales_key(key, value) in state)
                part[key] = value.view(-1)[piece.span].view(shape + more)
    return part
