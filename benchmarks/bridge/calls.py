"""Python calls Julia with three tensors, through pybridge and through juliacall."""

import importlib
import sys

import torch

import pybridge
from benchmarks.bridge.timing import compare

CODE = "(x, y, z) -> (z[1] = x[1] + y[1]; nothing)"


def main(scale: float) -> None:
    ours = pybridge.seval(CODE)
    theirs = importlib.import_module("juliacall").Main.seval(CODE)
    x, y, z = (torch.ones(4, 4) for _ in range(3))
    compare(
        "Python calls Julia with 3 tensors",
        max(1, int(2000 * scale)),
        lambda: ours(x, y, z),
        "juliacall with .numpy()",
        lambda: theirs(x.numpy(), y.numpy(), z.numpy()),
    )


if __name__ == "__main__":
    main(float(sys.argv[1]))
