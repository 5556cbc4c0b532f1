"""Everything that the Julia half calls or looks up in the Python half."""

import operator
import weakref
from builtins import KeyboardInterrupt
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pybridge._autograd import new_runner
from pybridge._calls import JuliaSymbol, JuliaValue
from pybridge._errors import JuliaError
from pybridge._governor.ladder import Reclaimed, Steps
from pybridge._governor.out_of_memory import holders, is_out_of_memory
from pybridge._governor.pressure import check, checks_automatically, govern, reclaim_steps
from pybridge._objective import Objective, new_batch, new_batches, new_engine
from pybridge._report.leaks import LeakCheck
from pybridge._report.report import report
from pybridge._runtime import connect

if TYPE_CHECKING:
    from pybridge._objective.engine import Engine

__all__ = [
    "JuliaError",
    "JuliaSymbol",
    "JuliaValue",
    "KeyboardInterrupt",
    "LeakCheck",
    "Objective",
    "advance",
    "before_write",
    "check",
    "checks_automatically",
    "connect",
    "engine_for_julia",
    "engine_parts",
    "holders",
    "is_out_of_memory",
    "julia_batches",
    "metrics_for_julia",
    "new_batch",
    "new_replay",
    "new_runner",
    "objective_around",
    "passed_through_julia",
    "reclaim_steps",
    "report_for_julia",
    "set_budget",
    "share_guard",
]

# By the address of their `watched` flags. Julia holds no engine in a lease, which the engine holds.
_guarded: "weakref.WeakValueDictionary[int, Engine]" = weakref.WeakValueDictionary()


def passed_through_julia(error: BaseException, stack: str) -> BaseException:
    if stack:
        error.add_note(f"It passed through Julia:\n{stack}")
    return error


def engine_for_julia(
    model: Any, loss: Any, staged: Any, distributed: Any, dtype: Any, has_bfloat16: bool
) -> "Engine":
    import torch

    if isinstance(dtype, str):
        dtype = getattr(torch, dtype, dtype)
    elif dtype is None and not has_bfloat16 and isinstance(model, torch.nn.Module):
        dtypes = {p.dtype for p in model.parameters() if p.requires_grad}
        dtype = torch.float32 if dtypes == {torch.bfloat16} else None
    return new_engine(model, loss, staged, distributed, dtype)


def engine_parts(engine: "Engine", has_bfloat16: bool) -> tuple[Any, ...]:
    """The two vectors, as tensors that no user's code can move, and a list of their parts."""
    from pybridge._objective.places import alias  # here, since it imports torch

    storage = engine.bound.storage
    if str(storage.data.dtype) == "torch.bfloat16" and not has_bfloat16:
        raise TypeError(
            "Julia has no type for bfloat16 elements. Make the Objective with dtype=torch.float32, "
            "which also keeps small steps from being rounded away, or run `using BFloat16s`."
        )
    parts = [(s.name, s.span.start, tuple(s.shape), s.strides) for s in storage.flat.slots]
    return alias(storage.data), alias(storage.gradient), parts


def share_guard(engine: "Engine", lease: JuliaValue, addresses: tuple[int, int, int]) -> None:
    engine.bound.guard.share_with(lease, addresses)
    _guarded[addresses[1]] = engine


def before_write(watched_address: int) -> None:
    if (engine := _guarded.get(watched_address)) is not None:
        engine.before_use()


def julia_batches(start: JuliaValue, weights: Any, /, **keywords: Any) -> Any:
    return new_batches(_JuliaBatches(start), weights, keywords)


class _JuliaBatches:
    """`start()` gives a function that gives each batch in a tuple of one, and then None."""

    def __init__(self, start: JuliaValue) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Any]:
        return map(operator.itemgetter(0), iter(self._start(), None))


def metrics_for_julia(engine: "Engine") -> Any:
    from pybridge._objective.metrics import for_julia  # here, since it imports torch

    return for_julia(engine.metrics)


def new_replay(engine: "Engine", data: Any) -> Any:
    from pybridge._objective.replay import Replay  # here, since it imports torch

    return Replay(engine, data)


def objective_around(engine: "Engine", twin: JuliaValue) -> Objective:
    return Objective._around(engine, twin)


def advance(steps: Steps[Any], answer: int | None) -> Any:
    """The name of the next rung that `steps` wants of Julia, or else its result as a tuple."""
    try:
        return next(steps) if answer is None else steps.send(answer)
    except StopIteration as stop:
        if isinstance(stop.value, Reclaimed):
            return stop.value.freed_bytes, tuple(stop.value.stages.items())
        return stop.value


def set_budget(enabled: bool, budget: Any) -> None:
    govern(enabled, budget=budget)


def report_for_julia() -> tuple[Any, ...]:
    taken = report()
    return list(taken.devices), list(taken.holders), str(taken), taken._repr_html_()
