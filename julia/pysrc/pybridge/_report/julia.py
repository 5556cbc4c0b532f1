"""What Julia holds, as `julia/src/report/holdings.jl` lists it."""

import sys
from typing import Any, NamedTuple

from pybridge import _gate
from pybridge._calls import JuliaValue
from pybridge._report.owners import Kind


class Hold(NamedTuple):
    name: str
    kind: Kind
    value: Any  # a Python object, or a handle's torch storage, or None
    address: int  # of a handle's or an array's memory
    nbytes: int
    is_array: bool  # one of Julia's own, and no tensor
    made_at: str | None


class Julia:
    """It counts Julia's own arrays if it is made `with_arrays`."""

    def __init__(self, *, with_arrays: bool) -> None:
        _gate.join_running_julia()
        self._with_arrays = with_arrays
        self._by_value: dict[int, list[Hold]] = {}
        self.value_classes: tuple[type, ...] = ()  # Python's wrappers of Julia's values
        self.has_wrappers, self.holds = False, []  # whether PythonCall or PyCall is loaded
        if _gate.can_enter():
            self.has_wrappers, holds = _gate.request("holdings")
            self.holds = self._parsed(holds)
            juliacalls = getattr(sys.modules.get("juliacall"), "ValueBase", JuliaValue)
            self.value_classes = (JuliaValue, juliacalls)

    def _parsed(self, holds: list[Any]) -> list[Hold]:
        return [x for x in map(Hold._make, holds) if self._with_arrays or not x.is_array]

    def holds_in(self, value: Any) -> list[Hold]:
        if id(value) not in self._by_value:
            self._by_value[id(value)] = self._parsed(_gate.request("holdings", value))
        return self._by_value[id(value)]
