"""Reducing a program's values, with no array to hold them all."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import torch

from pybridge._kernels import shards
from pybridge._kernels.bundles import is_empty, loops_of
from pybridge._kernels.compact import Compact
from pybridge._kernels.launches import COMPILE_FROM, Faults, decoded, laid_out, pieces
from pybridge._kernels.programs import HOST, program_for, unexpanded

_PRODUCT = re.compile(
    r"load (float32|float64) 0\n(?:mul \1 0 0\ngive - 1|load \1 [01]\nmul \1 0 1\ngive - 2)\n"
)
_LONGEST_DOT = 2**18  # elements, over which BLAS's own sum stays exact enough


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


def _products(text: str, loop: list[Any]) -> Iterator[torch.Tensor] | None:
    """Partial sums by BLAS, if the program only multiplies two packed vectors, or squares one."""
    if (found := _PRODUCT.fullmatch(text)) is None or is_empty(loop):
        return None
    [operands] = loops_of(loop)
    if any(x.dtype != getattr(torch, found[1]) or x.stride() != (1,) for x in operands):
        return None
    return (torch.dot(piece[0], piece[-1]) for piece in pieces(operands, _LONGEST_DOT))


@torch.compiler.disable  # type: ignore[untyped-decorator]
@torch.no_grad()
def sum_kernel(text: str, scalars: list[Any], loop: list[Any]) -> None:
    """Run a program that adds its values up in its first operand, which is expanded."""
    [operands] = loops_of(loop)
    program, faults = program_for(text, operands[0].device, scalars), Faults()
    flag, is_large = faults.flag_for(program), operands[0].numel() >= COMPILE_FROM
    if not (is_large and program.run_fused(operands, program.scalars(scalars, HOST) + flag)):
        inputs = program.scalars(scalars, program.device) + flag
        for target, *sources in pieces(operands):
            program.eager([unexpanded(target), *sources], inputs)
    faults.check()


def reduce_kernel(text: str, scalars: list[Any], loop: list[Any], name: str, number: int) -> Any:
    """torch's function `name` of all the program's values, over the ranks of sharding `number`."""
    reduce = getattr(torch, name)
    products = _products(text, loop) if name == "sum" else None
    total = _reduced(reduce, products or _values(text, scalars, loop))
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
