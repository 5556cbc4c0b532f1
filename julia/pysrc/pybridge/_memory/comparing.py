"""Comparing many tensors with one wait for each device, where `torch.equal` waits for each pair."""

import collections
from collections.abc import Iterable

import torch

from pybridge._memory.moving import is_dense

Pair = tuple[torch.Tensor, torch.Tensor]


def equal_each(pairs: Iterable[Pair]) -> list[bool]:
    """What `torch.equal` says of each pair."""
    answers: list[bool] = []
    by_device: dict[torch.device, dict[int, Pair]] = collections.defaultdict(dict)
    for position, (a, b) in enumerate(pairs):
        if not (is_dense(a) and is_dense(b)):
            answers.append(torch.equal(a, b))
            continue
        answers.append(False)
        if a.shape == b.shape:
            by_device[a.device][position] = a, b
    for group in by_device.values():
        for position, answer in zip(group, _on_one_device(list(group.values())), strict=True):
            answers[position] = answer
    return answers


def _on_one_device(pairs: list[Pair]) -> list[bool]:
    if len(pairs) == 1:
        return [torch.equal(*pairs[0])]
    return torch.stack([torch.eq(a, b).all() for a, b in pairs]).tolist()
