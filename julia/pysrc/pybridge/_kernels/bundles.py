"""Many tensors that Julia sees as one long array, so that an elementwise rule is traced once."""

from typing import Any

import torch

from pybridge._kernels.compact import Compact
from pybridge._memory.moving import is_dense, reach

_NUMBERS = {int, float, bool, complex, str, type(None)}
_PLAIN = {torch.Tensor, torch.nn.Parameter}  # Other classes may have hooks, as an Objective's has.


class Recording:
    """What a rule did to the bundles of some parameters, which it would do to any of their kind.

    A bundle has no memory that Julia can reach, so a rule can touch one only through kernels.

    Attributes:
        kernels: The text and scalars of each, and the `column` of each operand.
        is_whole: Whether the rule had no array but those bundles.
        changed: The entries of the state that it set.
    """

    def __init__(self) -> None:
        self.kernels: list[tuple[str, list[Any], list[int]]] = []
        self.is_whole = True
        self.changed: dict[str, Any] = {}


class Bundle:
    """`members` are contiguous, of one dtype and device, and share no memory.

    `column` is its place among the weights, the gradients and the state's arrays.
    """

    def __init__(self, members: list[Any], column: int, recording: Recording) -> None:
        self.members, self.column, self.recording = members, column, recording
        self.lengths = [x.numel() for x in members]


def record(text: str, scalars: list[Any], loop: list[Any]) -> None:
    """Add this kernel to the recording of any bundle in its `loop`."""
    if bundles := [x for x in loop if type(x) is Bundle]:
        recording = bundles[0].recording
        recording.kernels.append((text, scalars, [x.column for x in bundles]))
        recording.is_whole &= len(bundles) == len(loop[1::2])


def flat_loop(bundles: list[Bundle]) -> list[Any]:
    """The loop that Julia would give for these operands."""
    return [sum(bundles[0].lengths), *(x for bundle in bundles for x in (bundle, 0))]


def kinds_of(
    parameters: list[Any], gradients: list[Any], states: list[Any], sees_axes: bool
) -> dict[int, Any]:
    """By index, for those that can be bundled, what they must have in common.

    That includes their number of axes, if the rule `sees_axes`.
    """
    kinds, spans, odd = {}, [], set[int]()
    for i, (weights, gradient, state) in enumerate(zip(parameters, gradients, states, strict=True)):
        shape, device = gradient.shape, weights.device
        kind = [device, sees_axes and len(shape), *state]
        for value in (weights, gradient, *state.values()):
            if type(value) is Compact:
                kind.append(value.extra.dtype)
                value = value.main
            if type(value) in _NUMBERS:
                kind.append(repr(value))  # which tells 1 from 1.0, and 0.0 from -0.0
            elif type(value) in _PLAIN and is_dense(value) and (at := value.data_ptr()):
                kind.append(dtype := value.dtype)
                is_packed, storage = value.is_contiguous(), value.untyped_storage()
                stop = at + (value.nbytes if is_packed else reach(value))
                spans.append((at, stop, i))
                fits = is_packed and value.shape == shape and value.device == device
                # As `has_its_memory`, from what is already in hand. `outline` will refuse it.
                is_freed = stop > storage.data_ptr() + storage.nbytes()
                if not fits or is_freed or dtype.is_complex or value.is_neg():
                    odd.add(i)
            else:
                odd.add(i)
        if shape and 0 not in shape:
            kinds[i] = tuple(kind)
    end = last = 0
    for start, stop, i in sorted(spans):
        if start < end:
            odd |= {i, last}
        if stop > end:
            end, last = stop, i
    return {i: kind for i, kind in kinds.items() if i not in odd}


def is_empty(loop: list[Any]) -> bool:
    return not loop[0] or (type(loop[0]) is tuple and 0 in loop[0])


def loops_of(loop: list[Any]) -> list[list[Any]]:
    """The operands for each member, or just the one list of them if there is no bundle.

    `loop` is from `loop_of` in `program.jl`.
    """
    if type(loop[0]) is tuple:
        layouts = zip(loop[1::3], loop[2::3], loop[3::3], strict=True)
        return [[x.as_strided(loop[0], strides, offset) for x, strides, offset in layouts]]
    shape, blocks = loop[:1], loop[1::2]
    if Bundle not in map(type, blocks):
        return [[x.as_strided(shape, (1,), at) for x, at in zip(blocks, loop[2::2], strict=True)]]
    bundle = next(block for block in blocks if isinstance(block, Bundle))
    columns = [
        [x.flatten() for x in block.members]
        if isinstance(block, Bundle)
        else block.split(bundle.lengths)  # an array that the rule made
        for block in blocks
    ]
    return list(map(list, zip(*columns, strict=True)))
