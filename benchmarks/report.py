"""How long a report takes, as the number of live tensors grows."""

import argparse
import time

import torch

import pybridge


def seconds_for(count: int) -> float:
    tensors = [torch.ones(1) for _ in range(count)]
    started = time.perf_counter()
    in_use = pybridge.report().devices[0].in_use
    seconds = time.perf_counter() - started
    if in_use < sum(tensor.nbytes for tensor in tensors):
        raise SystemExit("the report missed some tensors")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--counts", type=int, nargs="+", default=[50_000, 100_000, 200_000, 400_000]
    )
    for count in parser.parse_args().counts:
        seconds = seconds_for(count)
        print(f"{count:>9,} tensors: {seconds:5.2f} s, {1e6 * seconds / count:4.1f} µs each")


if __name__ == "__main__":
    main()
