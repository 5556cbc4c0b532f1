"""Float32 values in fewer bits, as two tensors. Checkpoints hold both, so these are stored formats.

A value that falls between two codes gets the larger one if it is more than `threshold` of the way
there. With another threshold at each step, a change of a tenth of a code is kept once in ten steps,
where rounding to the nearest would always lose it.
"""

import dataclasses
import math
from typing import Self

import torch
from torch import Tensor

BLOCK = 64  # elements that share a scale


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Compact:
    """Half-precision weights with their low bits, or integer codes with their blocks' scales.

    Julia sees a packed array of Float32, which its kernels load and store only whole.
    `extra` is contiguous, and so are codes.
    """

    main: Tensor
    extra: Tensor
    threshold: float = 0.5
    layout: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # of a loop that is not flat

    @property
    def block(self) -> int:
        """The length of a block, or 0 for weights. Scales with two axes follow the rows."""
        if self.main.is_floating_point():
            return 0
        rows = self.extra.shape
        return math.prod(self.main.shape[1:]) // rows[1] if len(rows) == 2 else BLOCK

    # What a loop asks of its tensors

    @property
    def device(self) -> torch.device:
        return self.main.device

    @property
    def dtype(self) -> torch.dtype:
        return self.main.dtype

    def numel(self) -> int:
        return self.main.numel()

    def flatten(self) -> Self:
        return self

    def as_strided(self, shape: tuple[int, ...], strides: tuple[int, ...], _offset: int) -> Self:
        return self if strides == (1,) else dataclasses.replace(self, layout=(shape, strides))


def scales_shape(shape: torch.Size, *, is_sharded: bool) -> tuple[int, ...]:
    """Ranks split a tensor between its rows, so there no block may lie in two rows."""
    row = math.prod(shape[1:])
    if row % BLOCK == 0:
        return shape[0], row // BLOCK
    return (shape[0], 1) if is_sharded else (-(-shape.numel() // BLOCK),)


def _rounded(values: Tensor, threshold: Tensor) -> Tensor:
    below = values.floor()
    return torch.where(values - below > threshold, below + 1, below)


# Weights: the low bits count steps of magnitude, up or down from the model's weight.


def low_bits(high: torch.dtype, low: torch.dtype) -> int:
    """As many as `low` holds, and as float32 has beyond `high`."""
    return min(torch.iinfo(low).bits, 16 if high == torch.bfloat16 else 13)


def _gap(magnitude: Tensor, high: torch.dtype, bits: int) -> Tensor:
    """Between neighbouring values. It is never subnormal, which a processor may flush to 0."""
    info = torch.finfo(high)
    bounded = magnitude.clamp(max(info.tiny, 2.0**-100), info.max)
    power_of_two = (bounded.view(torch.int32) & 0x7F800000).view(torch.float32)
    return power_of_two * math.ldexp(info.eps, -bits)


def from_weights(high: Tensor, low: Tensor) -> Tensor:
    weight, steps = high.float(), low.float()
    magnitude = weight.abs()
    # Below a power of two, values lie twice as close.
    side = torch.where(steps < 0, magnitude * (1 - 2.0**-12), magnitude)
    exact = magnitude + steps * _gap(side, high.dtype, low_bits(high.dtype, low.dtype))
    return exact.clamp(min=0).copysign(weight)


def to_weights(x: Tensor, high: Tensor, low: Tensor, threshold: Tensor) -> tuple[Tensor, Tensor]:
    """Of `high` and `low`, only the types are used.

    A tie rounds away from 0, since the low bits can hold half a unit downwards but not upwards.
    """
    bits, magnitude = low_bits(high.dtype, low.dtype), x.abs()
    gap = _gap(magnitude, high.dtype, bits)
    steps = _rounded(magnitude / gap, threshold)
    whole = (steps * 2.0**-bits + 0.5).floor() * 2.0**bits
    return (whole * gap).copysign(x), torch.where(steps < math.inf, steps - whole, 0)


# Blocks: a scale's magnitude is the block's largest finite one, and it is negative if any value is.
# Then a value is ``±|scale| * (code / top)**2``. Otherwise it is ``scale * level**4``, where the
# codes from -top to top are the levels from 0 to 1, and only 0 is stored as 0: a rule may divide by
# it. The codes ±(top + 1) are ±Inf, and the one that is left is NaN.


def _top(codes: Tensor) -> int:
    return torch.iinfo(codes.dtype).max - 1


def from_blocks(codes: Tensor, scales: Tensor) -> Tensor:
    top, code, is_signed = _top(codes), codes.float(), scales < 0
    level = torch.where(is_signed, code, (code + top) * 0.5) / top
    square = level * level.abs()
    finite = torch.where(is_signed, square, square * square) * scales.abs()
    beyond = torch.where(code < -top - 1, math.nan, code * math.inf)
    return torch.where(code.abs() > top, beyond, finite)


def to_blocks(x: Tensor, codes: Tensor, _: Tensor, threshold: Tensor) -> tuple[Tensor, Tensor]:
    """Each row of `x` is a block. Of `codes`, only the type is used."""
    top, magnitude = _top(codes), x.abs()
    is_finite = magnitude < math.inf
    finite = torch.where(is_finite, x, 0)
    lowest = finite.amin(-1, keepdim=True)
    largest = torch.maximum(finite.amax(-1, keepdim=True), -lowest)
    divisor = torch.where(largest > 0, largest, 1)
    # Or float32's own error could move a value that has not changed.
    threshold = threshold.clamp(top * 2.0**-19, 1 - top * 2.0**-19)
    is_signed = (-lowest / divisor).clamp(min=0).sqrt() * top > threshold  # once it is rounded
    root = (magnitude / divisor).sqrt()
    steps = _rounded(torch.where(is_signed, root, root.sqrt() * 2) * top, threshold)
    unsigned = torch.where(x > 0, steps.clamp(min=1), 0) - top
    code = torch.where(is_signed, steps.copysign(x), unsigned)
    beyond = torch.where(x > 0, top + 1.0, torch.where(x < 0, -top - 1.0, -top - 2.0))
    return torch.where(is_finite, code, beyond), torch.where(is_signed, -largest, largest)
