"""Running programs on tensors: a launch for each large one, and one for a flat pack of small ones.

What is not compiled runs on a piece at a time, so that no temporary is as large as a tensor.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch

from pybridge import _torch_private as private
from pybridge._kernels import shards
from pybridge._kernels.bundles import is_empty, loops_of
from pybridge._kernels.programs import HOST, Program, is_flat, program_for

COMPILE_FROM = 2**16  # elements on the CPU, below which a call costs more than fusion saves
FUSE_FROM = 3  # operations
_LARGE_UPDATE = 2**20  # elements. It will be repeated, so even one operation repays compiling.
_PIECES, _SMALLEST_PIECE = 256, 2**15
_SCRATCH = 40  # bytes for each element of a piece: five Float64 values at once
_PACK_UP_TO = 2**12  # elements; copying so few costs less than a call of their own

Operands = list[torch.Tensor]


def scratch_bytes(lengths: list[int]) -> int:
    """Room enough for the unfused pieces of an update of tensors of these lengths."""
    return _SCRATCH * max(min(sum(lengths), _SMALLEST_PIECE), max(lengths) // _PIECES)


def _pieces(operands: Operands, most: int = 0) -> Iterator[Operands]:
    shape = operands[0].shape
    most = most or max(_SMALLEST_PIECE, shape.numel() // _PIECES)
    if shape.numel() <= most:
        yield operands
    elif (row := math.prod(shape[1:])) > most:
        for i in range(shape[0]):
            yield from _pieces([x[i] for x in operands], most)
    else:
        yield from map(list, zip(*(x.split(most // row) for x in operands), strict=True))


@torch.compiler.disable  # type: ignore[untyped-decorator]
@torch.no_grad()
def run_kernels(jobs: list[tuple[str, list[Any], list[Any]]], is_update: bool) -> None:
    """Each job has a program's text, its scalars and its loops. No two loops share memory."""
    by_program: dict[Program, list[tuple[list[Any], list[Operands]]]] = {}
    for text, scalars, loops in jobs:
        members = [operands for loop in loops for operands in loops_of(loop)]
        program = program_for(text, members[0][0].device, scalars)
        by_program.setdefault(program, []).append((scalars, members))
    for program, runs in by_program.items():
        fuses = _pays_to_fuse(program, [x for _, members in runs for x in members], is_update)
        for scalars, members in runs:
            _run(program, scalars, members, fuses)


def _pays_to_fuse(program: Program, members: list[Operands], is_update: bool) -> bool:
    """By this call alone, and not by what is already compiled.

    The two ways round differently, and a run that is resumed must choose as the first one did.
    """
    if program.arithmetic < FUSE_FROM and not (
        is_update and program.arithmetic and sum(x[0].numel() for x in members) >= _LARGE_UPDATE
    ):
        return False
    return program.device.type != "cpu" or any(is_flat(x, COMPILE_FROM) for x in members)


def _run(program: Program, scalars: list[Any], members: list[Operands], fuses: bool) -> None:
    # A scalar on the host becomes an argument of a device's compiled kernel, with no copy.
    on = functools.cache(functools.partial(program.scalars, scalars))

    def launch(operands: Operands) -> None:
        if not (fuses and program.run_fused(operands, on(HOST))):
            for piece in _pieces(operands):
                program.eager(piece, on(program.device))

    packs: list[list[Operands]] = []
    room = -1
    for operands in members:
        count = operands[0].numel()
        if count > _PACK_UP_TO or operands[0].ndim != 1:
            launch(operands)
            continue
        if count > room:
            packs.append([])
            room = _SMALLEST_PIECE
        packs[-1].append(operands)
        room -= count
    for pack in packs:
        if len(pack) == 1:
            launch(pack[0])
            continue
        columns = list(zip(*pack, strict=True))
        packed, lengths = list(map(torch.cat, columns)), [x.numel() for x in columns[0]]
        launch(packed)
        for i in program.written:
            private.copy_each(columns[i], packed[i].split_with_sizes(lengths))


def _values(text: str, scalars: list[Any], loop: list[Any]) -> Iterator[torch.Tensor]:
    """A program's, a piece at a time."""
    [operands] = loops_of(loop)
    program = program_for(text, operands[0].device, scalars)
    if is_empty(loop):  # this rank's shard, which has only to give a result of the right type
        operands = [x.new_ones(1) for x in operands]
    inputs = program.scalars(scalars, program.device)
    # With nothing to compute there is no temporary. The CPU's sums are more exact in pieces.
    load, *rest = program.lines
    is_whole = len(rest) == 1 and getattr(torch, load.dtype) == operands[0].dtype
    for piece in [operands] if is_whole and not operands[0].is_cpu else _pieces(operands):
        yield program.eager(piece, inputs).expand(piece[0].shape)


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
