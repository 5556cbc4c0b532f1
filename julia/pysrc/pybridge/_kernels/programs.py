"""A program that Julia has traced, as one compiled kernel and as torch's eager operations."""

import functools
import logging
from typing import Any

import torch

from pybridge import _torch_private as private
from pybridge._kernels.coding import Codes, coded
from pybridge._kernels.compiler import Compiled
from pybridge._kernels.integers import checked
from pybridge._kernels.narrowing import beyond_float32, narrowed, parse
from pybridge._kernels.operations import NEVER_FUSED, function_of

HOST = torch.device("cpu")
_TRUE = torch.tensor(True, device=HOST)
_log = logging.getLogger("pybridge")
_uncompiled: set[str] = set()  # the kinds of device that have no working compiler
_NO_ARITHMETIC = ("load", "scalar", "cast", "store", "give")

_TRIAL = "load float32 0\nneg float32 0\nstore - 1 1"

# Each stores, in operand 1, what it has rounded from operand 0.
_ROUNDINGS = {
    "float16": "load float32 0\ncast float16 0\nmul float16 1 1\ncast float32 2\nstore - 1 3",
    "bfloat16": "load float32 0\nround_to_bfloat16 float32 0\nstore - 1 1",
}


class Program:
    """`text` has a `Line` of `narrowing.py` on each line. `beyond` is from `beyond_float32`.

    Attributes:
        arithmetic: How many operations fusing would join.
        may_fault: Whether it takes a flag after its scalars. See `integers.checked`.
    """

    def __init__(
        self, text: str, device: torch.device, beyond: tuple[int, ...] = (), codes: Codes = ()
    ) -> None:
        if device.type == "mps":  # which has no such type
            text = text.replace("float64", "float32")
        lines = narrowed(parse(text), beyond)
        lines = checked(coded(lines, codes) if codes else lines)
        self._scalars = [(x.args[0], getattr(torch, x.dtype)) for x in lines if x.op == "scalar"]
        numbers = iter(range(len(self._scalars)))  # One of Julia's may be needed in two types.
        lines = [x._replace(args=(next(numbers),)) if x.op == "scalar" else x for x in lines]
        self.device, self.lines = device, lines
        self.written = [x.args[0] for x in lines if x.op == "store"]
        self.eager = function_of(lines, is_fused=False)
        self.arithmetic = sum(x.op not in _NO_ARITHMETIC for x in lines) + 10 * len(codes)
        self.is_coded = bool(codes)
        self.has_blocks = any(not main.is_floating_point for _, main, _ in codes)
        self.may_fault = any(x.op == "fault" for x in lines)
        self.can_fuse = (
            NEVER_FUSED.isdisjoint(x.op for x in lines)
            and "complex" not in text  # Inductor writes no code for those
            and device.type != "meta"
        )
        computed = [x for x in lines if x.op not in ("load", "scalar")]
        names = {x.op.removeprefix("round_to_") for x in computed} | {x.dtype for x in computed}
        self._roundings = sorted(names & _ROUNDINGS.keys())
        self._compiled: dict[tuple[Any, ...], Compiled | None] = {}

    def scalars(self, values: list[Any], device: torch.device) -> list[torch.Tensor]:
        return [
            torch.scalar_tensor(values[number], dtype=dtype, device=device)
            for number, dtype in self._scalars
        ]

    def is_copy(self, operands: list[torch.Tensor]) -> bool:
        """Whether ``operands[0].copy_(operands[1])`` does the same, with no temporary."""
        if self.arithmetic:
            return False
        ops = [x.op for x in self.lines]
        is_direct = ops == ["load", "cast", "store"] and self.lines[1].dtype == _name(operands[0])
        return len(operands) == 2 and (is_direct or ops == ["load", "store"])

    def run_fused(self, operands: list[torch.Tensor], scalars: list[torch.Tensor]) -> bool:
        """Whether it could. If not, nothing was written."""
        if not self.can_fuse or self.device.type in _uncompiled or not is_regular(operands, 2):
            return False
        storages = [private.storage_id(x.untyped_storage()) for x in operands]
        if any(storages.count(storages[i]) > 1 for i in self.written):
            return False  # torch cannot compile a write to one of two views, at any size
        if not all(_compiler_rounds(self.device, name) for name in self._roundings):
            return False
        return self.run_compiled(operands, scalars)

    def run_compiled(self, operands: list[torch.Tensor], scalars: list[torch.Tensor]) -> bool:
        # A GPU's kernel assumes that each input is aligned as its first was, which Inductor reads
        # from the storage offset. Otherwise it runs on a copy, which torch 2.6 and 2.7 then drop.
        aligned = [x.storage_offset() * x.itemsize % 16 == 0 for x in operands]
        if any(aligned[i] and operands[i].data_ptr() % 16 for i in self.written):
            return False
        kind: tuple[Any, ...] = (*aligned, *[x.dtype for x in operands])
        shape = operands[0].shape
        width = shape[-1] * self.has_blocks
        if len(shape) == 2:
            operands = list(map(unexpanded, operands))
            kind += width, *[(x.shape[0] > 1, x.shape[1] > 1, x.is_contiguous()) for x in operands]
        if kind not in self._compiled:
            self._compiled[kind] = Compiled(function_of(self.lines, is_fused=True), width)
        if (compiled := self._compiled[kind]) is None:
            return False
        try:
            return compiled(shape, operands, [*scalars, _TRUE])
        except private.CompileError as error:
            self._compiled[kind] = None
            self._give_up(str(error).strip().partition("\n")[0])
            return False

    def _give_up(self, reason: str) -> None:
        """A trial tells a fault with this program, such as a type that the card lacks, from all."""
        trial = program_for(_TRIAL, self.device, [])
        if trial is self:
            _uncompiled.add(self.device.type)
            _log.warning(
                "pybridge: torch.compile failed, so updates on %s run unfused, several times "
                "slower. The CPU needs a C++ compiler, and a GPU needs Triton. torch said: %s",
                self.device.type,
                reason,
            )
        elif trial.run_fused([torch.ones(100, device=self.device) for _ in range(2)], []):
            _log.warning(
                "pybridge: torch.compile failed on one update, which will run unfused, several "
                "times slower. torch said: %s",
                reason,
            )


def _name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def is_regular(operands: list[torch.Tensor], least: int) -> bool:
    """Whether they have `least` elements, and strides that follow from their shape.

    Each is a packed vector, or else a packed matrix, its transpose, a row or a column.
    """
    shape = operands[0].shape
    if len(shape) == 1:
        return shape[0] >= max(least, 2) and all(x.stride() == (1,) for x in operands)
    if len(shape) != 2 or shape.numel() < least or 1 in shape:
        return False
    others = (1, shape[0]), (0, 1), (1, 0), (0, 0)
    return all(x.stride() == (x.shape[1], 1) or x.stride() in others for x in operands)


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    if 0 not in (strides := tensor.stride()):
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in strides)]


_program = functools.lru_cache(maxsize=1024)(Program)


def program_for(text: str, device: torch.device, scalars: list[Any], codes: Codes = ()) -> Program:
    return _program(text, device, beyond_float32(scalars) if "assign" in text else (), codes)


@functools.cache
def _compiler_rounds(device: torch.device, name: str) -> bool:
    """Whether kernels keep each rounding to this type. torch 2.6 drops some regardless."""
    program, x = Program(_ROUNDINGS[name], device), torch.linspace(1, 2, 100, device=device)
    fused, eager = ([x, torch.empty_like(x)] for _ in range(2))
    program.eager(eager, [])
    return program.run_compiled(fused, []) and torch.equal(fused[1], eager[1])
