"""Train the UNet three ways, each in a fresh process, and compare loss, memory and speed."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil
from measure import WAYS
from memory import MIB
from rich.console import Console
from rich.table import Table


def run(way: str, options: argparse.Namespace) -> Any:
    script = Path(__file__).with_name("measure.py")
    command = [sys.executable, script, way, options.steps, options.size, options.cap]
    child = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=False)
    if child.returncode != 0:
        sys.exit(f"the run for {WAYS[way]} failed with status {child.returncode}; see above.")
    return json.loads(child.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--size", type=int, default=32, help="a volume's side, a multiple of 4")
    parser.add_argument(
        "--cap",
        type=int,
        default=min(1024, psutil.virtual_memory().available // 4 // MIB),
        help="stop a run that has grown by this many MiB (default: %(default)s)",
    )
    options = parser.parse_args()
    if options.steps < 1 or options.size < 4 or options.size % 4:
        parser.error("--steps must be at least 1, and --size a positive multiple of 4")

    table = Table(
        title=f"3D UNet on {options.size}³ volumes, Adam, one CPU thread",
        caption="Peak is resident memory above the baseline, which is the process after start-up.",
    )
    table.add_column("")
    for heading in ("steps", "loss", "peak MiB", "ms/step", "baseline MiB"):
        table.add_column(heading, justify="right")
    for way, name in WAYS.items():
        result = run(way, options)
        capped = " (cap)" if result["steps"] < options.steps else ""
        table.add_row(
            name,
            f"{result['steps']}{capped}",
            f"{result['loss']:.6f}",
            f"{result['peak_mib']:.0f}",
            f"{result['step_ms']:.1f}",
            f"{result['baseline_mib']:.0f}",
        )
    Console().print(table)


if __name__ == "__main__":
    main()
