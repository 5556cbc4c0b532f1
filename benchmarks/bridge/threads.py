"""The pace of a Python thread while the main one computes in Julia, and while it sleeps."""

import json
import statistics
import sys
import threading
import time
from collections.abc import Callable

import pybridge

CHURN = """seconds -> begin
    deadline = time() + seconds
    while time() < deadline
        sum(sin, rand(10_000))
    end
end"""


def seconds_each(wait: Callable[[float], object], seconds: float) -> float:
    """What one turn of a background loop takes, during `wait`."""
    turns, done = 0, threading.Event()

    def loop() -> None:
        nonlocal turns
        while not done.is_set():
            sum(range(1000))
            turns += 1

    thread, started = threading.Thread(target=loop), time.perf_counter()
    thread.start()
    wait(seconds)
    done.set()
    thread.join()
    return (time.perf_counter() - started) / turns


def main(scale: float) -> None:
    waits = pybridge.nogil(pybridge.seval(CHURN)), time.sleep
    rounds = [[seconds_each(wait, 0.5 * scale) for wait in waits] for _ in range(12)]
    ours, theirs = map(statistics.median, zip(*rounds[1:], strict=True))
    print(json.dumps(["a Python thread's loop during nogil", ours, "during a sleep", theirs]))


if __name__ == "__main__":
    main(float(sys.argv[1]))
