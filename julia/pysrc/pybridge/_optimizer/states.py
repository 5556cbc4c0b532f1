"""A parameter's state as the optimiser stores it, and as a step works on it.

Stored, it holds only tensors and plain values, and pybridge's own entries start with `OURS`. Open,
it is flat, it has only the rule's entries, and each array in few bits is one `Compact`.

torch.distributed.checkpoint fills a state by keys and shapes, and converts types in silence. So
that it refuses other bits, stored codes have one more axis, of length 1, and the key of their
scales has the bits.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from pybridge._kernels import launches, shards
from pybridge._kernels.compact import Compact, low_bits, scales_shape
from pybridge._optimizer.nesting import JOINT, State, flattened, nested

HALF = (torch.float16, torch.bfloat16)

OURS = "pybridge:"
LOW = OURS + "low"  # the weights' extra bits
STEPS = OURS + "steps"  # so far, which choose the threshold for rounding
SHARED = OURS + "shared"  # the state of a rule that takes its parameters together
SCALES = OURS + "scales"

_INTEGERS = {8: torch.int8, 16: torch.int16}
_GOLDEN = (math.sqrt(5) - 1) / 2  # whose multiples spread most evenly between 0 and 1


def is_blank(state: State | None) -> bool:
    """Whether the rule has nothing in it."""
    return not state or all(key.startswith(OURS) for key in state)


def scales_key(key: str, codes: Any) -> str | None:
    """Where the scales of the entry `key` are, if `codes` could be its codes."""
    path = key.replace("/", "//").replace(JOINT, "/")
    return f"{SCALES}{8 * codes.itemsize}:{path}" if _is_coded(codes) else None


def shape_of(key: str, value: torch.Tensor, state: State) -> torch.Size:
    """That of the array which the rule gets for this tensor of a stored `state`."""
    return value.shape[:-1] if scales_key(key, value) in state else value.shape


def own_part(whole: Compact) -> Compact:
    return Compact(shards.own_part(whole.main), shards.own_part(whole.extra), whole.threshold)


class Bits(NamedTuple):
    """The options `master_bits` and `state_bits`."""

    master: int | None = None
    state: int | None = None

    def check(self) -> None:
        for name, value, allowed in (
            ("master_bits", self.master, (24, 32)),
            ("state_bits", self.state, (8, 16)),
        ):
            if value is not None and (type(value) is not int or value not in allowed):
                raise ValueError(
                    f"{name} cannot be {value!r}. Give it {allowed[0]} or {allowed[1]}, or leave "
                    "it out."
                )

    def low_type(self, weights: torch.Tensor) -> torch.dtype | None:
        is_extended = self.master and weights.dtype in HALF and weights.numel()
        return _INTEGERS[self.master - 16] if self.master and is_extended else None

    def code_type(self, value: Any, weights: torch.Tensor) -> torch.dtype | None:
        """That in which `value` is to be kept, if it is such an array."""
        if not (self.state and isinstance(value, torch.Tensor) and value.is_floating_point()):
            return None
        return (
            _INTEGERS[self.state]
            if 8 * value.itemsize > self.state and _fits(value, weights)
            else None
        )


def _fits(value: torch.Tensor, weights: torch.Tensor) -> bool:
    if shards.is_dtensor(weights):
        return value.shape == weights.shape and shards.is_split_by_rows(weights)
    return value.numel() == weights.numel() > 0


class OpenState:
    """Opens `state` in place, until `close`. New tensors go on `device`.

    Attributes:
        low: The extra bits of the weights, if they have any.
    """

    def __init__(
        self,
        state: State,
        weights: torch.Tensor,
        device: torch.device,
        bits: Bits,
        *,
        is_step: bool,
    ) -> None:
        self._state, self._weights, self._device, self._bits = state, weights, device, bits
        self._ours = {key: value for key, value in state.items() if key.startswith(OURS)}
        self.threshold: float = (0.5 + is_step * self._ours.get(STEPS, 0) * _GOLDEN) % 1
        self._stored: dict[Compact, torch.Tensor] = {}
        flat = flattened({key: value for key, value in state.items() if key not in self._ours})
        for key, value in flat.items():
            if (name := scales_key(key, value)) and name in self._ours:
                flat[key] = Compact(
                    shards.viewed(value, lambda x: x[..., 0]), self._ours.pop(name), self.threshold
                )
                self._stored[flat[key]] = value
        _replace(state, flat)

    def settle(self) -> None:
        """Give it the bits that the optimiser has, in the place where they are needed."""
        for key, value in self._state.items():
            if type(value) is Compact and not self._is_settled(value):
                value = self._state[key] = self._resettled(value)
            if target := self.target_for(value, None):
                self._state[key] = self.fill(target, value)
        low, dtype = self._ours.pop(LOW, None), self._bits.low_type(self._weights)
        if dtype and (low is None or low.shape != self._weights.shape):
            low = self._new(self._weights.shape, dtype).zero_()
        if dtype and low is not None:
            if low.dtype != dtype:
                shift = low_bits(self._weights.dtype, dtype) - low_bits(
                    self._weights.dtype, low.dtype
                )
                low = (low.float() * 2.0**shift).floor().to(dtype)
            self._ours[LOW] = self._placed(low)

    @property
    def low(self) -> torch.Tensor | None:
        return self._ours.get(LOW)

    def target_for(self, value: Any, old: Any) -> Compact | None:
        """Room for `value`, if it is to be compact. That of `old` is used again if it fits."""
        if not (dtype := self._bits.code_type(value, self._weights)):
            return None
        if type(old) is Compact and old.main.shape == value.shape:
            return old
        scales = self._new(self._scales_shape(value.shape), torch.float32)
        return Compact(self._new(value.shape, dtype), scales, self.threshold)

    def fill(self, target: Compact, value: torch.Tensor) -> Compact:
        launches.encode(own_part(target), shards.own_part(self._placed(value)))
        return target

    def close(self, *, took_step: bool = False) -> None:
        flat = dict(self._state)
        for key, value in flat.items():
            if type(value) is Compact:
                stored = self._stored.get(value)
                flat[key] = (
                    shards.viewed(value.main, lambda x: x[..., None]) if stored is None else stored
                )
                self._ours[str(scales_key(key, value.main))] = value.extra
        if took_step and any(self._bits):
            self._ours[STEPS] = self._ours.get(STEPS, 0) + 1
        _replace(self._state, nested(flat) | self._ours)

    def _scales_shape(self, shape: torch.Size) -> tuple[int, ...]:
        return scales_shape(shape, is_sharded=shards.is_dtensor(self._weights))

    def _has_our_form(self, value: Compact) -> bool:
        return (
            value.main.dtype == _INTEGERS.get(self._bits.state or 0)
            and _fits(value.main, self._weights)
            and value.extra.shape == self._scales_shape(value.main.shape)
        )

    def _is_settled(self, value: Compact) -> bool:
        parts = value.main, value.extra
        return self._has_our_form(value) and all(self._placed(x, by_rows=True) is x for x in parts)

    def _resettled(self, value: Compact) -> Compact | torch.Tensor:
        parts = value.main, value.extra
        if self._has_our_form(value):
            main, extra = (self._placed(x, by_rows=True) for x in parts)
            return Compact(main, extra, self.threshold)
        main, extra = (shards.gathered_whole(x).to(self._device).contiguous() for x in parts)
        return self._placed(launches.decoded(Compact(main, extra)))

    def _placed(self, tensor: torch.Tensor, *, by_rows: bool = False) -> torch.Tensor:
        if shards.is_dtensor(self._weights) or shards.is_dtensor(tensor):
            tensor = shards.placed_like(tensor, self._weights, by_rows=by_rows)
        return tensor if shards.is_dtensor(tensor) else tensor.to(self._device).contiguous()

    def _new(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        local = shape
        if shards.is_dtensor(self._weights):
            own = shards.own_part(self._weights).shape
            local = own if shape == self._weights.shape else (own[0], *shape[1:])
        with torch.inference_mode(False):
            tensor = torch.empty(local, dtype=dtype, device=self._device)
            return shards.sharded_like(tensor, self._weights, shape)


def _is_coded(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _INTEGERS.values()


def _replace(state: State, entries: State) -> None:
    state.clear()
    state.update(entries)


def fault_in(state: State, weights: torch.Tensor) -> str | None:
    """What is wrong with pybridge's own entries in a stored `state`."""
    if LOW in state and not (_is_coded(state[LOW]) and state[LOW].shape == weights.shape):
        return "the weights' low bits are of another shape or type"
    if type(state.get(STEPS, 0)) is not int or type(state.get(SHARED, {})) is not dict:
        return f"{STEPS!r} or {SHARED!r} is of another type"
    arrays = {scales_key(key, value): value for key, value in flattened(state).items()}
    for key, scales in state.items():
        if key.startswith(SCALES) and not (key in arrays and _are_scales_of(scales, arrays[key])):
            return f"{key!r} does not fit its codes"
    return None


def _are_scales_of(scales: Any, codes: torch.Tensor) -> bool:
    if getattr(scales, "dtype", None) != torch.float32 or codes.shape[-1:] != (1,):
        return False
    shape = codes.shape[:-1]
    return any(scales.shape == scales_shape(shape, is_sharded=x) for x in {False, len(shape) > 1})


def with_tensors(state: State, copy: Callable[[str, torch.Tensor], torch.Tensor]) -> State:
    """A stored state with `copy(key, tensor)` for each of its tensors."""
    flat = flattened(state)
    return nested({k: copy(k, v) if isinstance(v, torch.Tensor) else v for k, v in flat.items()})
