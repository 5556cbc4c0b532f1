"""Run each workload each way, in fresh processes, and print ratios to pure PyTorch.

JULIA_PROJECT must name a project that has PythonCall.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from tqdm import tqdm

from pybridge._hosts.locate import find_julia, package_folder

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent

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
    "held": ("results held across steps", (*GOVERNED, "minor"), 1),
    "functional": ("no nn.Module", GOVERNED, 1),
    "compiled": ("torch.compile", GOVERNED, 1),
    "live": ("1 GiB live, 128 MiB budget", ("govern",), 1),
}
MOST_STEPS = 100  # where a way is very slow, or would take gigabytes


def run(workload: str, way: str, steps: int) -> Any:
    if way == "full" or (way == "none" and workload != "mlp"):
        steps = min(steps, MOST_STEPS)
    command: list[object] = [sys.executable, HERE / "torch_loop.py", workload, steps]
    if way != "torch":
        command = [find_julia().executable, "--startup-file=no", HERE / "loop.jl"]
        command += [workload, steps, way]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "examples"))),
        "JULIA_LOAD_PATH": os.pathsep.join(("@", "@v#.#", str(package_folder()), "@stdlib")),
        "JULIA_PYTHONCALL_EXE": sys.executable,
        "JULIA_CONDAPKG_BACKEND": "Null",
        "PYBRIDGE_GOVERNOR": "on" if way in ("govern", "scope") else "off",
    }
    child = subprocess.run(
        list(map(str, command)), env=environment, capture_output=True, text=True, check=False
    )
    if child.returncode != 0:
        sys.exit(f"{child.stderr}\n{workload} with {WAYS[way]} failed. {__doc__.splitlines()[-1]}")
    return json.loads(child.stdout.splitlines()[-1])


def table_of(results: dict[tuple[str, str], Any]) -> Table:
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

    runs = [(w, way) for w in options.workloads for way in WORKLOADS[w][1] if way in options.ways]
    results = {
        (workload, way): run(workload, way, options.steps * WORKLOADS[workload][2])
        for workload, way in tqdm(runs, disable=None)
    }
    Console().print(table_of(results))
    if options.json:
        rows = [{"workload": w, "way": way, **result} for (w, way), result in results.items()]
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
