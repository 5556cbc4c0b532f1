"""Moving tensors between a device and the host, a bucket at a time, while both go on working.

A copy overlaps other work only if the host's end of it is pinned, and pinned memory is scarce. So
every copy goes through one small ring of pinned buckets, on a stream for each direction. The host
works on one bucket while the next arrives and the last leaves. A bucket holds the device's own
types, so half precision takes half of the bus, and no conversion needs the device's memory.
"""

import collections
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import torch

from pybridge._exchange.streams import note_use
from pybridge._memory import idle_rings

BUCKETS = 3  # one arrives, one is in hand, and one leaves
BUCKET_BYTES = 2**26  # With fewer, the call into Julia for each would show beside Adam's own time.
_ALIGNMENT = 64  # of a piece in its bucket, in bytes, and in its tensor, in elements


def has_streams(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta", "mps")


class Piece(NamedTuple):
    """The same elements of some tensors of one shape. `span` counts them as `flatten` does."""

    owner: Any
    span: slice
    on_device: list[torch.Tensor]
    on_host: list[torch.Tensor]  # contiguous, and valid only while they are being received


class _Bucket:
    """It lies on two storages, since torch cannot compile a write to one of two views of one."""

    def __init__(self) -> None:
        memory = torch.empty(BUCKET_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._memory = memory, memory.new_empty(0).set_(memory.untyped_storage()[:])
        self._views: dict[tuple[int, torch.dtype], torch.Tensor] = {}
        self.used = 0
        self.pieces: list[Piece] = []
        self.moved: Any = None  # the event at the end of its last copies

    def take(self, like: torch.Tensor, storage: int = 0) -> torch.Tensor:
        if (view := self._views.get((storage, like.dtype))) is None:
            with torch.inference_mode(False):
                view = self._views[storage, like.dtype] = self._memory[storage].view(like.dtype)
        start = self.used // like.itemsize
        self.used += -(-like.nbytes // _ALIGNMENT) * _ALIGNMENT
        return view[start : start + like.numel()].view(like.shape)


class _Ring:
    def __init__(self, device: torch.device) -> None:
        module = torch.get_device_module(device)
        self.down, self.up = module.Stream(device), module.Stream(device)
        with torch.inference_mode(False), module.device(device):
            self.free = collections.deque(_Bucket() for _ in range(BUCKETS))


class Pipeline:
    """Has a ring to itself, as a context manager. Leaving it drops what has not been received.

    `receive` gets each bucket's pieces in order, inside a later `fetch` or `flush`, and may send.
    Afterwards the device's current stream waits for all that was sent. The host never does.
    """

    def __init__(self, device: torch.device, receive: Callable[[list[Piece]], None]) -> None:
        self.device, self._receive = device, receive
        self._module = torch.get_device_module(device)
        self._filling: _Bucket | None = None
        self._arriving: collections.deque[_Bucket] = collections.deque()
        self._leaving: _Bucket | None = None
        self._has_sent = False

    def __enter__(self) -> Self:
        try:
            self._ring: _Ring = idle_rings[self.device].pop()
        except IndexError:
            self._ring = _Ring(self.device)
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        if self._has_sent:
            self._close_leaving()
            self._module.current_stream(self.device).wait_stream(self._ring.up)
        if kind is None and len(self._ring.free) == BUCKETS:
            idle_rings[self.device].append(self._ring)
        else:  # After an error it may be in any state, and torch's cache can have it back.
            self._ring.down.synchronize()
        del self._ring, self._filling, self._arriving

    def fetch(self, owner: Any, tensors: list[torch.Tensor], limit: int | None = None) -> None:
        """Start copying one or two to the host. A bucket counts as full at `limit` bytes."""
        down, limit = self._ring.down, min(limit or BUCKET_BYTES, BUCKET_BYTES)
        down.wait_stream(self._module.current_stream(self.device))
        for span, parts in _split(tensors, limit, self._room_to_fetch):
            assert self._filling
            on_host = list(map(self._filling.take, parts, range(2)))
            with self._module.stream(down):
                for target, part in zip(on_host, parts, strict=True):
                    target.copy_(part, non_blocking=True)
                    note_use(part, down)
            self._filling.pieces.append(Piece(owner, span, parts[:1], on_host))

    def flush(self) -> None:
        """Receive all that has been fetched."""
        self._close_filling()
        while self._arriving:
            self._receive_next()

    def send(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Start copying the contiguous `source` to the device. On return, it may be written."""
        flat = source.view(-1)
        for span, [part] in _split([target], BUCKET_BYTES, self._room_to_send):
            assert self._leaving
            self._upload([(part, self._leaving.take(part).copy_(flat[span].view(part.shape)))])

    def send_back(self, pieces: list[Piece]) -> None:
        """While they are being received: the first tensor of each, from where it lies."""
        self._upload([(piece.on_device[0], piece.on_host[0]) for piece in pieces])
        self._arriving[0].moved = self._ring.up.record_event()

    def _upload(self, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        up, self._has_sent = self._ring.up, True
        up.wait_stream(self._module.current_stream(self.device))
        with self._module.stream(up):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
                note_use(target, up)

    def _room_to_fetch(self, least: int, limit: int) -> int:
        if self._filling and self._filling.used + least > limit:
            self._close_filling()
            if len(self._arriving) > 1:
                self._receive_next()
        if not self._filling:
            self._filling = self._next_bucket(self._ring.down.wait_event)
        return limit - self._filling.used

    def _room_to_send(self, least: int, limit: int) -> int:
        if self._leaving and self._leaving.used + least > limit:
            self._close_leaving()
        if not self._leaving:
            self._leaving = self._next_bucket(lambda event: event.synchronize())
        return limit - self._leaving.used

    def _next_bucket(self, wait_for: Callable[[Any], None]) -> _Bucket:
        bucket = self._ring.free.popleft()
        if bucket.moved is not None:
            wait_for(bucket.moved)
        bucket.used = 0
        return bucket

    def _close_filling(self) -> None:
        if bucket := self._filling:
            bucket.moved, self._filling = self._ring.down.record_event(), None
            self._arriving.append(bucket)

    def _close_leaving(self) -> None:
        if bucket := self._leaving:
            bucket.moved, self._leaving = self._ring.up.record_event(), None
            self._ring.free.append(bucket)

    def _receive_next(self) -> None:
        bucket = self._arriving[0]
        bucket.moved.synchronize()
        pieces, bucket.pieces, bucket.moved = bucket.pieces, [], None
        self._receive(pieces)
        self._ring.free.append(self._arriving.popleft())


def _split(
    tensors: list[torch.Tensor], limit: int, room: Callable[[int, int], int], start: int = 0
) -> Iterator[tuple[slice, list[torch.Tensor]]]:
    """Pieces that fill buckets. `room(least, limit)` finds one, and gives the bytes left in it."""
    count, size = tensors[0].numel(), sum(x.itemsize for x in tensors)
    padding = _ALIGNMENT * len(tensors)
    if count * size <= limit // 4:
        room(count * size + padding, limit)
        yield slice(start, start + count), tensors
        return
    if all(x.is_contiguous() for x in tensors):
        tensors = [x.view(-1) for x in tensors]
    rows = len(tensors[0])
    row, first = count // rows, 0
    if row * size > limit // 4:
        for i in range(rows):
            yield from _split([x[i] for x in tensors], limit, room, start + i * row)
        return
    while first < rows:
        fitting = (room(limit // 4 + padding, limit) - padding) // (row * size)
        last = min(rows, first + (fitting // _ALIGNMENT * _ALIGNMENT or fitting))
        yield slice(start + first * row, start + last * row), [x[first:last] for x in tensors]
        first = last
