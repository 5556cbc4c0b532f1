"""Running programs on tensors: a launch for each large one, and one for a flat pack of small ones.

What is not compiled runs on a piece at a time, so that no temporary is as large as a tensor.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from pybridge import _torch_private as private
from pybridge._exchange.exceptions import Refusal
from pybridge._kernels import coding
from pybridge._kernels.bundles import loops_of, record
from pybridge._kernels.coding import Operands
from pybridge._kernels.compact import Compact
from pybridge._kernels.integers import FAULT
from pybridge._kernels.programs import HOST, Program, is_regular, program_for

COMPILE_FROM = 2**16  # elements on the CPU, below which a call costs more than fusion saves
FUSE_FROM = 3  # operations
_LARGE_UPDATE = 2**20  # elements. It will be repeated, so even one operation repays compiling.
_PIECES, _SMALLEST_PIECE = 256, 2**15
_SCRATCH = 40  # bytes for each element of a piece: five Float64 values at once
_CODED_PIECE, _CODED_SCRATCH = 2**13, 56  # the same on a device, with compact operands
_PACK_UP_TO = 2**12  # elements; copying so few costs less than a call of their own
_COPY = "load float32 1\nstore - 0 0"


def scratch_bytes(lengths: list[int], *, is_compact: bool) -> int:
    """Room enough for the unfused pieces of an update of tensors of these lengths, on a device."""
    smallest, each = (_CODED_PIECE, _CODED_SCRATCH) if is_compact else (_SMALLEST_PIECE, _SCRATCH)
    return each * max(min(sum(lengths), smallest), max(lengths) // _PIECES)


def pieces(operands: Operands, most: int = 0, *, whole_rows: bool = False) -> Iterator[Operands]:
    shape = operands[0].shape
    most = most or max(_SMALLEST_PIECE, shape.numel() // _PIECES)
    if shape.numel() <= most:
        yield operands
    elif (row := math.prod(shape[1:])) > most and not whole_rows:
        for i in range(shape[0]):
            yield from pieces([x[i] for x in operands], most)
    else:
        yield from map(list, zip(*(x.split(most // row or 1) for x in operands), strict=True))


class Faults:
    """A flag on each device, which kernels set where Julia would throw. Reading it is a wait."""

    def __init__(self) -> None:
        self._flags: dict[torch.device, torch.Tensor] = {}

    def flag_for(self, program: Program) -> list[torch.Tensor]:
        if not program.may_fault:
            return []
        if program.device not in self._flags:
            self._flags[program.device] = torch.zeros((), dtype=torch.bool, device=program.device)
        return [self._flags[program.device]]

    def check(self) -> None:
        if any(not flag.is_meta and flag.item() for flag in self._flags.values()):
            raise Refusal(FAULT)


class _Call:
    """What one call from Julia runs, and what is left to do once it has."""

    def __init__(self, is_update: bool) -> None:
        self._is_update = is_update
        self._runs: dict[Program, list[tuple[list[Any], list[Operands]]]] = {}
        self._padded: list[tuple[torch.Tensor, torch.Tensor]] = []  # originals, and their copies
        self._faults = Faults()

    def add(self, text: str, scalars: list[Any], members: list[list[Any]]) -> None:
        device = members[0][0].device
        if Compact not in map(type, itertools.chain(*members)):
            self._runs.setdefault(program_for(text, device, scalars), []).append((scalars, members))
            return
        alike: dict[tuple[Program, float, int], list[Operands]] = {}
        for operands in members:
            compact = [x for x in operands if type(x) is Compact]
            if not compact:
                self.add(text, scalars, [operands])
            elif not coding.is_direct(operands):
                self._run_decoded(text, scalars, operands)
            else:
                program = program_for(text, device, scalars, coding.codes_of(operands))
                kind = program, compact[0].threshold, max(x.block for x in compact)
                for parts, originals in coding.spread(operands):
                    alike.setdefault(kind, []).append(parts)
                    if originals:
                        self._padded += ((originals[i], parts[i]) for i in program.written)
        for (program, threshold, _), some in alike.items():
            self._runs.setdefault(program, []).append(([*scalars, threshold], some))

    def _run_decoded(self, text: str, scalars: list[Any], operands: list[Any]) -> None:
        copies = {i: decoded(x) for i, x in enumerate(operands) if type(x) is Compact}
        plain = [laid_out(copies[i], x) if i in copies else x for i, x in enumerate(operands)]
        call = _Call(self._is_update)
        call.add(text, scalars, [plain])
        call.run()
        for i in copies.keys() & program_for(text, plain[0].device, scalars).written:
            encode(operands[i], copies[i])

    def run(self) -> None:
        for program, runs in self._runs.items():
            fuses = self._pays_to_fuse(program, [x for _, members in runs for x in members])
            for scalars, members in runs:
                _run(program, scalars, self._faults.flag_for(program), members, fuses)
        for original, copy in self._padded:
            original.copy_(copy[:, : original.numel()])
        self._faults.check()

    def _pays_to_fuse(self, program: Program, members: list[Operands]) -> bool:
        """By this call alone, and not by what is already compiled.

        The two ways round differently, and a run that is resumed must choose as the first one did.
        """
        if program.arithmetic < FUSE_FROM and not (
            self._is_update
            and program.arithmetic
            and sum(x[0].numel() for x in members) >= _LARGE_UPDATE
        ):
            return False
        is_large = (is_regular(x, COMPILE_FROM) for x in members)
        return program.device.type != "cpu" or any(is_large)


@torch.compiler.disable  # type: ignore[untyped-decorator]
@torch.no_grad()
def run_kernels(jobs: list[tuple[str, list[Any], list[Any]]], is_update: bool) -> None:
    """Each job has a program's text, its scalars and its loops. No two loops share memory."""
    call = _Call(is_update)
    for text, scalars, loops in jobs:
        for loop in loops:
            record(text, scalars, loop)
        call.add(text, scalars, [operands for loop in loops for operands in loops_of(loop)])
    call.run()


def _copy(target: Any, source: Any) -> None:
    call = _Call(is_update=False)
    call.add(_COPY, [], [[target, source]])
    call.run()


def decoded(source: Compact) -> torch.Tensor:
    """Its values, in a new float32 tensor."""
    with torch.inference_mode(False):
        values = source.main.new_empty(source.main.shape, dtype=torch.float32)
    _copy(values.view(-1), Compact(source.main.contiguous(), source.extra))
    return values


def encode(target: Compact, values: torch.Tensor) -> None:
    packed = target.main.contiguous()
    _copy(Compact(packed, target.extra, target.threshold), values.contiguous().view(-1))
    if packed is not target.main:
        target.main.copy_(packed)


def laid_out(values: torch.Tensor, source: Compact) -> torch.Tensor:
    """The `decoded` values of `source`, as its loop reads them."""
    return values.as_strided(*source.layout) if source.layout else values.view(-1)


def _run(
    program: Program, scalars: list[Any], flag: Operands, members: list[Operands], fuses: bool
) -> None:
    # A scalar on the host becomes an argument of a device's compiled kernel, with no copy.
    on = functools.cache(lambda device: program.scalars(scalars, device) + flag)

    def launch(operands: Operands) -> None:
        if fuses and program.run_fused(operands, on(HOST)):
            return
        if program.is_copy(operands):
            operands[0].copy_(operands[1])
        else:
            is_tight = program.is_coded and program.device != HOST
            most = is_tight * max(_CODED_PIECE, operands[0].numel() // _PIECES)
            for piece in pieces(operands, most, whole_rows=program.has_blocks):
                program.eager(piece, on(program.device))

    packs: list[list[Operands]] = []
    room = -1
    for operands in members:
        count = operands[0].numel()
        if count > _PACK_UP_TO or operands[0].ndim != 1 + program.has_blocks:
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
        packed, lengths = list(map(torch.cat, columns)), [x.shape[0] for x in columns[0]]
        launch(packed)
        for i in program.written:
            private.copy_each(columns[i], packed[i].split_with_sizes(lengths))
