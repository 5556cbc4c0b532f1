"""A function of operands and scalars, through `torch.compile`."""

import functools
import logging
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from pybridge import _torch_private as private

_OPTIONS = {
    "emulate_precision_casts": True,  # or it would skip each rounding to half precision
    "cpp.dynamic_threads": True,  # or a kernel whose first tensor was small would have one thread
    "size_asserts": False,  # which repeat, at each launch, what the guards have checked
}
_MOST_SHAPES = 4096
_last = threading.local()  # its `launch` is the kernel that has just run, with its arguments


class Compiled:
    """For operands of fixed types, alignments and kinds of strides, and any `width` but 0 of rows.

    A call says whether it ran.

    Finding the kernel by torch's guards costs more than running it on a small tensor. They can
    depend only on the shape, so they are asked once for each.
    """

    def __init__(self, function: Callable[..., Any], width: int = 0) -> None:
        def fused(operands: list[torch.Tensor], scalars: list[torch.Tensor]) -> bool:
            # Where the compiler is turned off, this would otherwise make whole-size temporaries.
            if not torch.compiler.is_compiling():
                return False
            for x in operands if width else ():
                if x.shape[1] != 1 and x.shape[1] != width:  # which makes it a constant
                    return False
            function(operands, scalars)
            return True

        # torch keeps compiled versions, and limits their number, for each code object.
        own = types.FunctionType(fused.__code__.replace(), globals(), closure=fused.__closure__)
        self._guarded = torch.compile(own, dynamic=True, backend=_inductor)
        # By shape: the kernel, its integers, and each argument's place among those and the inputs.
        self._found: dict[torch.Size, tuple[Callable[..., Any], list[int], list[int]]] = {}

    def __call__(
        self, shape: torch.Size, operands: list[torch.Tensor], scalars: list[torch.Tensor]
    ) -> bool:
        if found := self._found.get(shape):
            kernel, integers, order = found
            kernel(*map([*integers, *operands, *scalars].__getitem__, order))
            return True
        # Detached, or torch would compile again for each rank of their bases.
        operands = [x.detach() for x in operands]
        if not self._guarded(operands, scalars):
            return False
        kernel, args = vars(_last).pop("launch", (None, ()))  # A stance may force another back end.
        integers = [x for x in args if type(x) is int]
        places = {id(x): i for i, x in enumerate((*integers, *operands, *scalars))}
        if args and len(self._found) < _MOST_SHAPES and all(id(x) in places for x in args):
            self._found[shape] = kernel, integers, [places[id(x)] for x in args]
        return True


def _inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    _announce()
    # A GPU's division is otherwise off by up to two units in the last place.
    exact = {} if private.exact_division is None else {"eager_numerics.division_rounding": True}
    kernel = private.inductor(graph, inputs, _OPTIONS | exact)

    def noting(*args: Any) -> Any:
        result = kernel(*args)
        _last.launch = kernel, args
        return result

    return noting


@functools.cache
def _announce() -> None:
    logging.getLogger("pybridge").warning(
        "pybridge: compiling an update into one kernel. That takes up to a minute the first "
        "time, and torch keeps the result on disk."
    )
