"""Running loops at once on one core, so that a change in the machine's speed reaches all alike."""

import json
import os
import queue
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

from benchmarks import children

Key = TypeVar("Key")


class Runner(NamedTuple):
    """A loop that reports to `benchmarks.governor.workloads.Meter`."""

    command: list[str]
    governed: bool

    def start(self) -> subprocess.Popen[str]:
        setting = {"PYBRIDGE_GOVERNOR": "on" if self.governed else "off"}
        pipe, environment = subprocess.PIPE, children.environment() | setting
        return subprocess.Popen(self.command, env=environment, stdin=pipe, stdout=pipe, text=True)


def _race(runners: dict[str, Runner], core: int) -> dict[str, Any]:
    running = {way: runner.start() for way, runner in runners.items()}
    try:
        for child in running.values():
            if child.stdout is None or child.stdout.readline() != "ready\n":
                sys.exit(f"{child.args!r} did not start. Has JULIA_PROJECT all its packages?")
            if hasattr(os, "sched_setaffinity"):
                os.sched_setaffinity(child.pid, {core})
        for child in running.values():
            print(file=child.stdin, flush=True)
        return {way: json.loads(child.communicate()[0]) for way, child in running.items()}
    finally:
        for child in running.values():
            child.kill()


def races(
    keys: Sequence[Key], runners_of: Callable[[Key], dict[str, Runner]], at_once: int = 2
) -> dict[Key, dict[str, Any]]:
    """The result of each way, in each key's race."""
    cores: queue.Queue[int] = queue.Queue()
    for core in os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else [0]:
        cores.put(core)

    def run(key: Key) -> dict[str, Any]:
        core = cores.get()
        try:
            return _race(runners_of(key), core)
        finally:
            cores.put(core)

    with ThreadPoolExecutor(min(cores.qsize(), at_once)) as pool:
        results = tqdm(pool.map(run, keys), total=len(keys), disable=None)
        return dict(zip(keys, results, strict=True))
