"""Everything that the Julia half calls or looks up in the Python half."""

from builtins import KeyboardInterrupt
from typing import TYPE_CHECKING, Any

from pybridge._autograd import new_runner
from pybridge._calls import JuliaSymbol, JuliaValue
from pybridge._errors import JuliaError
from pybridge._governor.ladder import Reclaimed, Steps
from pybridge._governor.out_of_memory import holders, is_out_of_memory
from pybridge._governor.pressure import check, checks_automatically, govern, reclaim_steps
from pybridge._objective import Objective, new_engine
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
    "check",
    "checks_automatically",
    "connect",
    "engine_parts",
    "holders",
    "is_out_of_memory",
    "new_engine",
    "new_replay",
    "new_runner",
    "objective_around",
    "passed_through_julia",
    "reclaim_steps",
    "report_for_julia",
    "set_budget",
]


def passed_through_julia(error: BaseException, stack: str) -> BaseException:
    if stack:
        error.add_note(f"It passed through Julia:\n{stack}")
    return error


def engine_parts(engine: "Engine") -> tuple[Any, ...]:
    layout = tuple((name, span.start, span.stop) for name, span in engine.layout.items())
    return *engine.new_aliases(), layout


def new_replay(engine: "Engine", *batch: Any) -> Any:
    from pybridge._objective.replay import Replay  # here, since it imports torch

    return Replay(engine, batch)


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
