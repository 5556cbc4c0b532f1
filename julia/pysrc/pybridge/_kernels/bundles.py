"""Many tensors that Julia sees as one vector, so that an elementwise rule is traced once."""

from typing import Any

import torch


class Bundle:
    """`members` are contiguous, of one dtype and device, and share no memory."""

    def __init__(self, members: list[torch.Tensor]) -> None:
        self.members = members
        self.lengths = [member.numel() for member in members]


def loops_of(loop: list[Any]) -> list[list[torch.Tensor]]:
    """The operands for each member, or just the one list of them if there is no bundle.

    `loop` has a shape, and for each operand a tensor, strides (None if flat) and an offset.
    """
    shape, blocks = loop[0], loop[1::3]
    bundle = next((block for block in blocks if isinstance(block, Bundle)), None)
    if bundle is None:
        layouts = zip(blocks, loop[2::3], loop[3::3], strict=True)
        return [[x.as_strided(shape, strides or (1,), offset) for x, strides, offset in layouts]]
    columns = [
        [member.view(-1) for member in block.members]
        if isinstance(block, Bundle)
        else block.split(bundle.lengths)  # an array that the rule made
        for block in blocks
    ]
    return list(map(list, zip(*columns, strict=True)))
