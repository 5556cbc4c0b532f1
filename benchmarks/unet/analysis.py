"""Checking that the ways computed the same thing, and predicting the peak at a larger size."""

import math
import statistics
from typing import Any

TARGET = (512, 512, 128)
TOLERANCE = 1e-3

Row = dict[str, Any]


def disagreements(rows: list[Row]) -> list[str]:
    found = []
    first_by_size: dict[tuple[int, ...], Row] = {}
    for row in rows:
        if row["out_of_memory"]:
            continue
        first = first_by_size.setdefault(tuple(row["size"]), row)
        if not row["float32"]:
            found.append(f"{row['label']} did not stay in Float32 at {row['size']}")
        pairs = zip(row["losses"], first["losses"], strict=True)
        if not all(math.isclose(a, b, rel_tol=TOLERANCE) for a, b in pairs):
            found.append(
                f"at {row['size']}, {row['label']} has losses {row['losses']} "
                f"and {first['label']} has {first['losses']}"
            )
    return found


def _line(rows: list[Row], size: tuple[int, ...]) -> float:
    voxels = [math.prod(row["size"]) for row in rows]
    slope, intercept = statistics.linear_regression(voxels, [row["peak"] for row in rows])
    return intercept + slope * math.prod(size)


def predictions(rows: list[Row]) -> list[Row]:
    """For each way with three sizes or more, a line in the voxels through its two largest.

    Small sizes would bend the line: torch gives them another convolution back end. The error is
    that of the same method on the largest size, when fitted to the two below it.
    """
    found = []
    for label in dict.fromkeys(row["label"] for row in rows):
        done = (row for row in rows if row["label"] == label and not row["out_of_memory"])
        by_voxels = {math.prod(row["size"]): row for row in done}
        if len(by_voxels) < 3:
            continue
        small, middle, largest = (by_voxels[voxels] for voxels in sorted(by_voxels)[-3:])
        found.append(
            {
                "label": label,
                "size": TARGET,
                "predicted_peak": _line([middle, largest], TARGET),
                "held_out_size": largest["size"],
                "held_out_error": _line([small, middle], largest["size"]) / largest["peak"] - 1,
            }
        )
    return found
