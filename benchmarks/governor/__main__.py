"""Run each workload each way, in fresh processes, and print ratios to pure PyTorch.

The ways of one workload run at once, on one core where the system allows that, and are timed in CPU
time, so that a change in the machine's speed reaches them all alike.

JULIA_PROJECT must name a project that has PythonCall.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from benchmarks import children
from benchmarks.race import Runner, races

HERE = Path(__file__).resolve().parent

WAYS = {
    "torch": "pure PyTorch",
    "none": "no care",
    "full": "GC.gc() each step",
    "minor": "GC.gc(false) each step",
    "govern": "govern!()",
    "scope": "@scope",
}
GOVERNED = ("torch", "govern", "scope")
# name: description, ways, steps as a multiple of --steps
WORKLOADS = {
    "conv": ("conv net", tuple(WAYS), 1),
    "mlp": ("tiny MLP", tuple(WAYS), 20),
    "held": ("results held across steps", GOVERNED, 1),
    "functional": ("no nn.Module", GOVERNED, 1),
    "compiled": ("torch.compile", GOVERNED, 1),
    "live": ("1 GiB live, 128 MiB budget", ("govern",), 1),
}
Results = dict[tuple[str, str], Any]
MOST_STEPS = 100  # where a way is very slow, or would take gigabytes


def runner(workload: str, way: str, steps: int) -> Runner:
    if way == "full" or (way == "none" and workload != "mlp"):
        steps = min(steps, MOST_STEPS)
    command = children.python(HERE / "torch_loop.py", workload, steps)
    if way != "torch":
        command = children.julia(HERE / "loop.jl", workload, steps, way)
    return Runner(command, way in ("govern", "scope"))


def table_of(results: Results) -> Table:
    headings = ("steps", "peak MiB", "ratio", "drift MiB", "ms/step", "ratio", "collector")
    table = Table("workload", "way", *headings)
    for (workload, way), result in results.items():
        peaks, pure = result["peaks_mib"], results.get((workload, "torch"))
        table.add_row(
            WORKLOADS[workload][0],
            WAYS[way],
            str(result["steps"]),
            f"{max(peaks):.0f}",
            f"{max(peaks) / max(pure['peaks_mib']):.2f}" if pure and workload != "mlp" else "",
            f"{max(peaks[5:]) - max(peaks[:5]):+.0f}",
            f"{result['step_ms']:.3g}",
            f"{result['step_ms'] / pure['step_ms']:.2f}" if pure else "",
            f"{result['collector_share']:.1%}",
        )
    table.caption = "Drift is the second half's peak less the first half's."
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000, help="a multiple of 10")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()
    if options.steps < 10 or options.steps % 10:
        parser.error("--steps must be a positive multiple of 10")

    def runners(workload: str) -> dict[str, Runner]:
        _, ways, multiple = WORKLOADS[workload]
        return {x: runner(workload, x, options.steps * multiple) for x in ways if x in options.ways}

    by_workload = races(options.workloads, runners)
    results = {(w, way): result for w, ways in by_workload.items() for way, result in ways.items()}
    Console().print(table_of(results))
    if options.json:
        rows = [{"workload": w, "way": way, **result} for (w, way), result in results.items()]
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
