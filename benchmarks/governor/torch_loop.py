"""The loop in pure PyTorch: `torch_loop.py WORKLOAD STEPS`."""

import sys

import torch

from benchmarks.governor.workloads import RATE, Meter, Workload, build


def train_step(workload: Workload, optimizer: torch.optim.SGD) -> tuple[torch.Tensor, torch.Tensor]:
    x, y = torch.rand(workload.input_shape), torch.rand(workload.target_shape)
    output = workload.model(x)
    loss = torch.nn.functional.mse_loss(output, y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    return output, loss


def main(name: str, steps: int) -> None:
    workload = build(name)
    optimizer = torch.optim.SGD(workload.parameters, lr=RATE)
    for _ in range(2):
        train_step(workload, optimizer)
    meter, loss = Meter(), float("nan")
    held: list[object] = [None]
    for step in range(1, steps + 1):
        results = train_step(workload, optimizer)
        loss = results[1].item()
        if name == "held":
            held[0] = results
        del results
        if step % (steps // 10) == 0:
            meter.tick()
    meter.report(steps, loss)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
