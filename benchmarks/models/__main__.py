"""Train each model with AdamW in three ways, and compare their losses, peaks and step times.

Each way has a process of its own, for its peak. They take each step at once on one core, and are
timed in CPU time, so that a change in the machine's speed reaches them alike.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import IO, NamedTuple, cast

from tqdm import trange

from benchmarks import children

HERE = Path(__file__).resolve().parent
MODELS = {
    "distilgpt2": "distilgpt2",
    "unet": "MONAI's UNet",
    "resnet50": "ResNet-50",
    "vit": "ViT-base",
}
WAYS = ("torch", "Objective", "JuliaOptimizer")
TOLERANCE = 1e-4


class Reading(NamedTuple):
    loss: float
    seconds: float
    peak: int
    baseline: int


def race(
    model: str, steps: int, batch: int | None, ways: tuple[str, ...] = WAYS
) -> dict[str, list[Reading]]:
    environment = children.environment() | children.steady_heap()
    environment |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    readings: dict[str, list[Reading]] = {way: [] for way in ways}
    with contextlib.ExitStack() as stack:
        runners = {
            way: stack.enter_context(
                subprocess.Popen(
                    children.python(HERE / "runner.py", model, way, *([batch] if batch else [])),
                    env=environment,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    bufsize=0,
                )
            )
            for way in ways
        }

        def step_at_once(*some: str) -> None:
            for way in some:
                with contextlib.suppress(BrokenPipeError):
                    cast(IO[bytes], runners[way].stdin).write(b"step\n")
            for way in some:
                if not (line := cast(IO[bytes], runners[way].stdout).readline()):
                    sys.exit(f"{model} by way of {way} failed; the reason is above.")
                readings[way].append(Reading(*json.loads(line)))

        # They load the model and take the first step, which is not timed, in turns. The pages of
        # the weights' file stay resident in one process if another has them mapped too.
        for way in ways:
            step_at_once(way)
            if hasattr(os, "sched_setaffinity"):
                os.sched_setaffinity(runners[way].pid, {min(os.sched_getaffinity(0))})
        for _ in trange(1, steps, desc=MODELS[model], disable=None, leave=False):
            step_at_once(*ways)
    return readings


def show(model: str, readings: dict[str, list[Reading]]) -> bool:
    """Print a row for each way, and say whether the losses agree."""
    agreed = True
    for way, ours in readings.items():
        pairs = list(zip(ours, readings["torch"], strict=True))
        errors = [abs(a.loss - b.loss) / abs(b.loss) for a, b in pairs]
        agreed &= all(error <= TOLERANCE for error in errors)
        last, theirs = pairs[-1]
        cells = (
            MODELS[model],
            way,
            f"{last.loss:.5f}",
            f"{max(errors):.1g}",
            f"{last.baseline / 2**20:,.0f}",
            f"{last.peak / 2**20:,.0f}",
            f"{last.peak / theirs.peak:.2f}",
            f"{statistics.median(a.seconds for a, _ in pairs[1:]):.3g}",
            f"{statistics.median(a.seconds / b.seconds for a, b in pairs[1:]):.2f}",
        )
        print(f"| {' | '.join(cells)} |", flush=True)
    return agreed


def show_many_tensors(count: int) -> None:
    command = children.python(HERE / "many_tensors.py", count)
    output = subprocess.check_output(command, env=children.environment())
    work, ours, peer, theirs = json.loads(output)
    times = f"JuliaOptimizer {1e3 * ours:.2f} ms, {peer} {1e3 * theirs:.2f} ms"
    print(f"\n{work}: {times}, ratio {ours / theirs:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, help="samples in a step, in place of each model's own")
    parser.add_argument("--tensors", type=int, default=1000, help="for the last line; 0 for none")
    options = parser.parse_args()
    if (
        options.steps < 2
        or options.tensors < 0
        or (options.batch is not None and options.batch < 1)
    ):
        parser.error("--steps must be at least 2, --batch at least 1, and --tensors not negative")
    print(
        "| Model | Way | Last loss | Worst loss error | Baseline MiB | Peak MiB | Ratio "
        "| Step s | Ratio |\n" + "|---" * 9 + "|",
        flush=True,
    )
    agreed = [show(model, race(model, options.steps, options.batch)) for model in options.models]
    if options.tensors:
        show_many_tensors(options.tensors)
    if not all(agreed):
        sys.exit(f"a loss differs from torch's by more than {TOLERANCE}, relative")


if __name__ == "__main__":
    main()
