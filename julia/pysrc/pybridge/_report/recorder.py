"""Memory over the steps of a loop."""

import gc
import os
import sys
from typing import Any

from pybridge import _gate
from pybridge._governor import readings

_MARKS = {  # counter: its label, colour and height on the axes
    "julia": ("Julia collection", "#7f7f7f", 0.03),
    "julia_full": ("full, by pybridge", "#d55e00", 0.07),
    "python_full": ("full Python collection", "#cc79a7", 0.11),
}


def _collections() -> dict[str, int]:
    every, full = _gate.request("collections") if _gate.can_enter() else (0, 0)
    python = gc.get_stats()[-1]["collections"]
    return {"julia": every, "julia_full": full, "python_full": python}


class Recorder:
    """Call `step` once in each iteration, and `plot` at the end.

    Attributes:
        memory: For each series, such as ``"host resident"``, its bytes by step.
        collections: The steps that had a ``"julia"`` collection of any kind, a ``"julia_full"``
            one that pybridge asked for, or a ``"python_full"`` one.
    """

    __module__ = "pybridge"

    def __init__(self) -> None:
        _gate.join_running_julia()
        self.memory: dict[str, dict[int, int]] = {}
        self.collections: dict[str, list[int]] = {kind: [] for kind in _MARKS}
        self._steps = 0
        self._counts = _collections()

    def step(self) -> None:
        """Record the memory now, and any collection since the last step."""
        self._steps += 1
        values = {"host resident": readings.resident_bytes()}
        for index, (allocated, reserved) in readings.device_use().items():
            values[f"device {index} allocated"] = allocated
            values[f"device {index} reserved"] = reserved
        for name, value in values.items():
            self.memory.setdefault(name, {})[self._steps] = value
        before, self._counts = self._counts, _collections()
        for kind, count in self._counts.items():
            if count > before[kind]:
                self.collections[kind].append(self._steps)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Return a matplotlib figure, and save it to `path` if that is given."""
        if not self._steps:
            raise ValueError("nothing is recorded yet. Call step() in each iteration of the loop.")
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise ImportError(
                f"plotting needs matplotlib. Run `{sys.executable} -m pip install matplotlib`."
            ) from None
        figure = Figure(figsize=(8, 4), layout="constrained")
        axes = figure.subplots()
        for name, series in self.memory.items():
            axes.plot(list(series), [value / 2**20 for value in series.values()], label=name)
        for kind, (label, colour, height) in _MARKS.items():
            if steps := self.collections[kind]:
                place = axes.get_xaxis_transform()
                axes.plot(steps, [height] * len(steps), "|", c=colour, label=label, transform=place)
        axes.set(xlabel="step", ylabel="MiB", ylim=(0, 1.1 * axes.dataLim.y1))
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside upper center", ncols=4, frameon=False)
        if path is not None:
            figure.savefig(path, dpi=120)
        return figure
