"""One step of SGD over many small tensors, where the cost of reaching each shows most."""

import sys

import torch

import pybridge
from benchmarks.bridge.timing import compare


def main(count: int) -> None:
    ours, theirs = ([torch.ones(16, 16, requires_grad=True) for _ in range(count)] for _ in "ab")
    rule = pybridge.seval("(x, dx; lr) -> (x .-= Float32(lr) .* dx; nothing)")
    julia = pybridge.JuliaOptimizer(ours, rule, lr=2**-10)
    sgd = torch.optim.SGD(theirs, lr=2**-10, foreach=True)
    for parameter in (*ours, *theirs):
        parameter.grad = torch.ones_like(parameter)
    compare(f"SGD on {count:,} tensors", 20, julia.step, "torch's foreach", sgd.step)
    if not all(map(torch.equal, ours, theirs)):
        sys.exit("the two ways did not train alike")


if __name__ == "__main__":
    main(int(sys.argv[1]))
