"""Reducing a program's values to a number, a piece at a time and over all ranks."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from pybridge._kernels import shards
from pybridge._kernels.bundles import is_empty, loops_of
from pybridge._kernels.compact import Compact
from pybridge._kernels.launches import Faults, decoded, laid_out, pieces
from pybridge._kernels.programs import program_for


def _values(text: str, scalars: list[Any], loop: list[Any]) -> Iterator[torch.Tensor]:
    """A program's, a piece at a time."""
    [operands] = loops_of(loop)
    operands = [laid_out(decoded(x), x) if type(x) is Compact else x for x in operands]
    program, faults = program_for(text, operands[0].device, scalars), Faults()
    if is_empty(loop):  # this rank's shard, which has only to give a result of the right type
        operands = [x.new_ones(1) for x in operands]
    inputs = program.scalars(scalars, program.device) + faults.flag_for(program)
    # With nothing to compute there is no temporary. The CPU's sums are more exact in pieces.
    load, *rest = program.lines
    is_whole = len(rest) == 1 and getattr(torch, load.dtype) == operands[0].dtype
    for piece in [operands] if is_whole and not operands[0].is_cpu else pieces(operands):
        yield program.eager(piece, inputs).expand(piece[0].shape)
    if not is_empty(loop):
        faults.check()


def _reduced(reduce: Any, values: Iterator[torch.Tensor]) -> torch.Tensor:
    partials = list(map(reduce, values))
    total: torch.Tensor = reduce(torch.stack(partials)) if partials[1:] else partials[0]
    return total


def reduce_kernel(text: str, scalars: list[Any], loop: list[Any], name: str, number: int) -> Any:
    """torch's function `name` of all the program's values, over the ranks of sharding `number`."""
    reduce = getattr(torch, name)
    total = _reduced(reduce, _values(text, scalars, loop))
    if number:
        rows = shards.gathered(torch.stack([total, torch.full_like(total, is_empty(loop))]), number)
        total = reduce(rows[rows[:, 1] == 0, 0])
    return total.item()


def norm_kernels(jobs: list[tuple[str, list[Any], list[Any], float, int]]) -> tuple[float, ...]:
    """The p-norm of each program's values, with one wait for each device."""
    norms: dict[torch.device, dict[int, torch.Tensor]] = {}
    for place, (text, scalars, loop, p, number) in enumerate(jobs):
        norm = functools.partial(torch.linalg.vector_norm, ord=p)
        total = _reduced(norm, _values(text, scalars, loop))
        if number:
            total = norm(shards.gathered(total * (not is_empty(loop)), number))
        norms.setdefault(total.device, {})[place] = total
    found: dict[int, float] = {}
    for some in norms.values():
        found |= zip(some, torch.stack(list(some.values())).tolist(), strict=True)
    return tuple(found[place] for place in range(len(jobs)))
