"""Everything that the Julia half calls or looks up in the Python half."""

from builtins import KeyboardInterrupt
from typing import TYPE_CHECKING, Any

from pybridge._calls import JuliaSymbol, JuliaValue
from pybridge._errors import JuliaError
from pybridge._objective import Objective, new_engine
from pybridge._reclaim import reclaim
from pybridge._runtime import connect

if TYPE_CHECKING:
    from pybridge._objective.engine import Engine

__all__ = [
    "JuliaError",
    "JuliaSymbol",
    "JuliaValue",
    "KeyboardInterrupt",
    "Objective",
    "connect",
    "engine_parts",
    "new_engine",
    "objective_around",
    "passed_through_julia",
    "reclaim_for_julia",
]


def passed_through_julia(error: BaseException, stack: str) -> BaseException:
    if stack:
        error.add_note(f"It passed through Julia:\n{stack}")
    return error


def engine_parts(engine: "Engine") -> tuple[Any, ...]:
    layout = tuple((name, span.start, span.stop) for name, span in engine.layout.items())
    return *engine.new_aliases(), layout


def objective_around(engine: "Engine", twin: JuliaValue) -> Objective:
    return Objective._around(engine, twin)


def reclaim_for_julia() -> tuple[Any, ...]:
    result = reclaim()
    return result.freed_bytes, tuple(result.stages.items())
