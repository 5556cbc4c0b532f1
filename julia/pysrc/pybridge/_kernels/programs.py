"""Running what Julia has traced: as one compiled kernel, or eagerly on a piece at a time."""

import bisect
import functools
import itertools
import logging
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pybridge import _torch_private as private
from pybridge._kernels import shards
from pybridge._kernels.bundles import loops_of
from pybridge._kernels.operations import NEVER_FUSED, function_of

COMPILE_FROM = 2**16  # elements on the CPU, below which a call costs more than fusion saves
FUSE_FROM = 3  # operations
_PIECES, _SMALLEST_PIECE = 256, 2**15
_SCRATCH = 40  # bytes for each element of a piece: five Float64 values at once
_PACK_UP_TO = 2**12  # elements; copying so few costs less than a call of their own

_HOST = torch.device("cpu")
_TRUE = torch.tensor(True, device=_HOST)
_log = logging.getLogger("pybridge")
_uncompiled: set[str] = set()  # the kinds of device whose compiler has failed
_NO_ARITHMETIC = ("load", "scalar", "cast", "store", "give")


class Program:
    """A line is ``operation dtype arguments...``, and an argument is an earlier line's number.

    ``load`` and ``scalar`` take an input's number instead, and ``store`` an operand's and a line's.
    """

    def __init__(self, text: str, device: torch.device) -> None:
        lines = [line.split() for line in text.splitlines()]
        if device.type == "mps":  # which has no such type
            lines = [[word.replace("float64", "float32") for word in line] for line in lines]
        self.device = device
        self.written = [int(line[2]) for line in lines if line[0] == "store"]
        self._scalars = [getattr(torch, line[1]) for line in lines if line[0] == "scalar"]
        self.eager = function_of(lines, is_fused=False)
        self._is_worth_fusing = (
            sum(line[0] not in _NO_ARITHMETIC for line in lines) >= FUSE_FROM
            and NEVER_FUSED.isdisjoint(line[0] for line in lines)
            and "complex" not in text  # Inductor writes no code for those
            and device.type != "meta"
        )
        self._rounds_to_half = any(
            "float16" in op + dtype for op, dtype, *_ in lines if op not in ("load", "scalar")
        )
        self._lines = lines
        self._compiled: dict[tuple[bool, ...], Callable[..., bool]] = {}  # by what is aligned

    def scalars(self, values: list[Any], device: torch.device) -> list[torch.Tensor]:
        return [
            torch.scalar_tensor(value, dtype=dtype, device=device)
            for value, dtype in zip(values, self._scalars, strict=True)
        ]

    def run_fused(self, operands: list[torch.Tensor], scalars: list[torch.Tensor]) -> bool:
        """Whether it could. If not, nothing was written."""
        if not self._is_worth_fusing or self.device.type in _uncompiled:
            return False
        if not _is_flat(operands, 2):
            return False
        storages = [private.storage_id(x.untyped_storage()) for x in operands]
        if any(storages.count(storages[i]) > 1 for i in self.written):
            return False  # torch cannot compile a write to one of two views, at any size
        if self._rounds_to_half and not _compiler_rounds(self.device):
            return False
        return self.run_compiled(operands, scalars)

    def run_compiled(self, operands: list[torch.Tensor], scalars: list[torch.Tensor]) -> bool:
        # A GPU's kernel assumes that each input is aligned as its first was, which Inductor reads
        # from the storage offset. Otherwise it runs on a copy, which torch 2.6 and 2.7 then drop.
        aligned = tuple(x.storage_offset() * x.itemsize % 16 == 0 for x in operands)
        if any(aligned[i] and operands[i].data_ptr() % 16 for i in self.written):
            return False
        if aligned not in self._compiled:
            self._compiled[aligned] = _compile(function_of(self._lines, is_fused=True))
        try:
            # Detached, or torch would compile again for each rank of their bases.
            return self._compiled[aligned]([x.detach() for x in operands], [*scalars, _TRUE])
        except private.CompileError as error:
            _uncompiled.add(self.device.type)
            _log.warning(
                "pybridge: torch.compile failed, so updates on %s run unfused, several times "
                "slower. The CPU needs a C++ compiler, and a GPU needs Triton. torch said: %s",
                self.device.type,
                str(error).strip().partition("\n")[0],
            )
            return False


def _is_flat(operands: list[torch.Tensor], least: int) -> bool:
    return operands[0].numel() >= least and all(x.stride() == (1,) for x in operands)


_program = functools.lru_cache(maxsize=1024)(Program)


# From operand 0: a square in float16, and a rounding to bfloat16.
_ROUNDINGS = """load float32 0
cast float16 0
mul float16 1 1
cast float32 2
round_to_bfloat16 float32 0
store - 1 3
store - 2 4"""


@functools.cache
def _compiler_rounds(device: torch.device) -> bool:
    """Whether kernels keep each rounding to half precision. torch 2.6 drops some regardless."""
    program, x = Program(_ROUNDINGS, device), torch.linspace(1, 2, 100, device=device)
    fused, eager = ([x, torch.empty_like(x), torch.empty_like(x)] for _ in range(2))
    program.eager(eager, [])
    return program.run_compiled(fused, []) and all(map(torch.equal, fused, eager))


@functools.cache
def _announce() -> None:
    _log.warning(
        "pybridge: compiling an update into one kernel. That takes up to a minute the first "
        "time, and torch keeps the result on disk."
    )


def _compile(function: Callable[..., Any]) -> Callable[..., bool]:
    def fused(operands: list[torch.Tensor], scalars: list[torch.Tensor]) -> bool:
        # Where the compiler is turned off, this would otherwise make whole-size temporaries.
        if not torch.compiler.is_compiling():
            return False
        function(operands, scalars)
        return True

    # torch keeps compiled versions, and limits their number, for each code object.
    own = types.FunctionType(fused.__code__.replace(), globals(), closure=fused.__closure__)
    # Inductor would otherwise skip each rounding to half precision, which a rule may depend on.
    compiled = torch.compile(own, dynamic=True, options={"emulate_precision_casts": True})
    if not private.dynamo_config.disable:
        _announce()
    return compiled


def scratch_bytes(lengths: list[int]) -> int:
    """Room enough for the unfused pieces of an update of tensors of these lengths."""
    return _SCRATCH * max(min(sum(lengths), _SMALLEST_PIECE), max(lengths) // _PIECES)


def _pieces(operands: list[torch.Tensor], most: int = 0) -> Iterator[list[torch.Tensor]]:
    shape = operands[0].shape
    most = most or max(_SMALLEST_PIECE, shape.numel() // _PIECES)
    if shape.numel() <= most:
        yield operands
    elif (row := math.prod(shape[1:])) > most:
        for i in range(shape[0]):
            yield from _pieces([x[i] for x in operands], most)
    else:
        yield from map(list, zip(*(x.split(most // row) for x in operands), strict=True))


@torch.no_grad()
def run_kernel(text: str, scalars: list[Any], loops: list[list[Any]]) -> None:
    """Run one program over each of `loops`, which share no memory."""
    members = [operands for loop in loops for operands in loops_of(loop)]
    program = _program(text, members[0][0].device)
    # A scalar on the host becomes an argument of a device's compiled kernel, with no copy.
    on = functools.cache(functools.partial(program.scalars, scalars))
    # By this call alone, not by what is already compiled. The two ways round differently, and a
    # run that is resumed in a new process must choose as the first one did.
    fuses = program.device.type != "cpu" or any(_is_flat(x, COMPILE_FROM) for x in members)

    def run(operands: list[torch.Tensor]) -> None:
        if not (fuses and program.run_fused(operands, on(_HOST))):
            for piece in _pieces(operands):
                program.eager(piece, on(program.device))

    small = []
    for operands in members:
        if operands[0].ndim == 1 and operands[0].numel() <= _PACK_UP_TO:
            small.append(operands)
        else:
            run(operands)
    ends = [0, *itertools.accumulate(lengths := [operands[0].numel() for operands in small])]
    start = 0
    while start < len(small):
        stop = bisect.bisect(ends, ends[start] + _SMALLEST_PIECE) - 1
        columns, count = list(zip(*small[start:stop], strict=True)), stop - start
        packed = [torch.cat(column) if count > 1 else column[0] for column in columns]
        run(packed)
        for i in program.written if count > 1 else ():
            private.copy_each(columns[i], packed[i].split(lengths[start:stop]))
        start = stop


def reduce_kernel(text: str, scalars: list[Any], loop: list[Any], name: str, number: int) -> Any:
    """torch's function `name` of all the program's values, over the ranks of sharding `number`."""
    [operands] = loops_of(loop)
    program, reduce = _program(text, operands[0].device), getattr(torch, name)
    inputs, is_empty = program.scalars(scalars, program.device), 0 in loop[0]
    if is_empty:  # this rank's shard, which has only to give a result of the right type
        operands = [x.new_ones(1) for x in operands]
    partials = [reduce(program.eager(x, inputs).expand(x[0].shape)) for x in _pieces(operands)]
    total = reduce(torch.stack(partials)) if partials[1:] else partials[0]
    return (reduce(shards.gathered(total, is_empty, number)) if number else total).item()
