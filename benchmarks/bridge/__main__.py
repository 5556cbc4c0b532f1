"""Time each way of crossing the border beside its peer, and print the ratios.

A row whose peer is not in JULIA_PROJECT is left out.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import children
from pybridge._hosts.libjulia import settle_openssl
from pybridge._hosts.locate import find_julia

HERE = Path(__file__).resolve().parent
Rows = list[list[Any]]  # the work, our seconds, the peer, and its seconds


def _output(command: list[str], **variables: str) -> str:
    environment = children.environment() | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-4000:]}")
    return done.stdout


def _juliacall() -> dict[str, str]:
    return {
        "PYBRIDGE_HOST": "juliacall",
        "PYTHON_JULIACALL_EXE": children.julia()[0],
        "PYTHON_JULIACALL_PROJECT": os.environ.get("JULIA_PROJECT", ""),
    }


def _script(name: str, variables: Callable[[], dict[str, str]] = dict) -> Callable[[float], Rows]:
    def measure(scale: float) -> Rows:
        launch = children.julia if name.endswith(".jl") else children.python
        return list(
            map(json.loads, _output(launch(HERE / name, scale), **variables()).splitlines())
        )

    return measure


def _start(scale: float) -> Rows:
    def seconds(**variables: str) -> float:
        return float(_output(children.python(HERE / "start.py"), **variables))

    # juliacall alone does not start if Python's OpenSSL is older than Julia's.
    clash = settle_openssl(find_julia(), needed=False)
    peer = _juliacall() | {"BENCHMARK_LIBCURL": "libcurl.so.4" if clash else ""}
    # The first pair may have to precompile.
    pairs = [(seconds(), seconds(**peer)) for _ in range(1 + max(1, int(5 * scale)))]
    ours, theirs = map(statistics.median, zip(*pairs[1:], strict=True))
    return [["start to first Julia call", ours, "juliacall", theirs]]


PARTS = {
    "exchange": (_script("exchange.jl"), ("PythonCall", "DLPack")),
    "calls": (_script("calls.py", _juliacall), ("PythonCall",)),
    "threads": (_script("threads.py"), ()),
    "handles": (_script("handles.jl"), ()),
    "step": (_script("step.py", children.steady_heap), ()),
    "start": (_start, ("PythonCall",)),
}


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1e-3 else f"{1e6 * seconds:.3g} µs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--scale", type=float, default=1, help="the share of the full size to run")
    options = parser.parse_args()
    if not options.scale > 0:
        parser.error("--scale must be positive")
    print("| Work | pybridge | Peer | Peer's time | Ratio |\n|---|---|---|---|---|", flush=True)
    for name in options.parts:
        measure, packages = PARTS[name]
        if missing := children.missing_packages(*packages):
            print(
                f"Left out {name}: the Julia project lacks {', '.join(missing)}.", file=sys.stderr
            )
            continue
        for work, ours, peer, theirs in measure(options.scale):
            cells = (work, _duration(ours), peer, _duration(theirs), f"{ours / theirs:.2f}")
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
