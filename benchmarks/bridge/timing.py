"""Timing rivals in turns, so that a change in the machine's speed reaches them alike."""

import json
import statistics
import time
from collections.abc import Callable

ROUNDS = 41


def compare(
    work: str, calls: int, ours: Callable[[], object], peer: str, theirs: Callable[[], object]
) -> None:
    """Print the median seconds a call of each, as a line of JSON."""
    seconds: tuple[list[float], ...] = ([], [])
    for _ in range(1 + ROUNDS):
        for times, f in zip(seconds, (ours, theirs), strict=True):
            started = time.perf_counter()
            for _ in range(calls):
                f()
            times.append((time.perf_counter() - started) / calls)
    medians = [statistics.median(times[1:]) for times in seconds]
    print(json.dumps([work, medians[0], peer, medians[1]]), flush=True)
