"""Race govern!() against one minor, two minor and one full collection at the end of each step.

Its rival is the fastest of those that bounds memory. JULIA_PROJECT must name a project that has
PythonCall, DLPack and Optimisers.
"""

import argparse
import itertools
import json
import os
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from benchmarks import children
from benchmarks.race import Runner, races

HERE = Path(__file__).resolve().parent

WAYS = {"minor": "1 minor", "two_minor": "2 minor", "full": "1 full", "govern": "govern!()"}
FORMS = {"function": "in a function", "top": "at top level"}
STEPS = {"weights": 100, "activations": 100, "tiny": 20_000, "resnet50": 40, "distilgpt2": 40}
MOST_FULL_STEPS = 100


def is_bounded(result: dict[str, Any]) -> bool:
    peaks = result["peaks_mib"]
    return len(peaks) == 10 and max(peaks[5:]) <= 1.25 * max(peaks[:5]) + 4


def table_of(results: dict[tuple[str, str], dict[str, Any]]) -> Table:
    headings = ("growth MiB", "ratio", "process ratio", "ms/step", "ratio", "collector", "fulls")
    table = Table("workload", "loop", "way", *headings)
    for (workload, form), ways in results.items():
        bounded = [result for way, result in ways.items() if way != "govern" and is_bounded(result)]
        rival = min(bounded, key=lambda result: result["step_ms"], default=None)
        for way, result in ways.items():
            growth, ratios = max(result["peaks_mib"]), ["", "", ""]
            if way == "govern" and rival:
                rivals = max(rival["peaks_mib"])
                process = (growth + result["baseline_mib"]) / (rivals + rival["baseline_mib"])
                step = result["step_ms"] / rival["step_ms"]
                ratios = [f"{x:.2f}" for x in (growth / max(rivals, 1), process, step)]
            note = ", the rival" if result is rival else "" if is_bounded(result) else ", unbounded"
            table.add_row(
                workload,
                FORMS[form],
                WAYS[way] + note,
                f"{growth:.0f}",
                *ratios[:2],
                f"{result['step_ms']:.4g}",
                ratios[2],
                f"{result['collector_share']:.1%}",
                str(result["fulls"]),
                end_section=way == "govern",
            )
    table.caption = "Growth is the peak resident size less that before the first step."
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="a multiple of 10; by default, by workload")
    parser.add_argument("--workloads", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--steady-heap", action="store_true", help="fix glibc's mmap threshold")
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()
    if options.steps is not None and (options.steps < 10 or options.steps % 10):
        parser.error("--steps must be a positive multiple of 10")
    if options.steady_heap:
        os.environ.update(children.steady_heap())

    def runner(workload: str, form: str, way: str) -> Runner:
        steps = options.steps or STEPS[workload]
        steps = min(steps, MOST_FULL_STEPS) if way == "full" else steps
        return Runner(children.julia(HERE / "loop.jl", workload, steps, way, form), way == "govern")

    results = races(
        list(itertools.product(options.workloads, options.forms)),
        lambda key: {way: runner(*key, way) for way in WAYS if way in options.ways},
        at_once=1,  # a race of four language models takes 12 GiB
    )
    Console().print(table_of(results))
    if options.json:
        rows = [{"workload": w, "form": form, **ways} for (w, form), ways in results.items()]
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
