"""Train the UNet from Python, with the Adam in adam.jl."""

import argparse
from pathlib import Path

import unet
from tqdm import trange

import pybridge


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--size", type=int, default=32, help="a volume's side, a multiple of 4")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    pybridge.include(Path(__file__).with_name("adam.jl"))
    step = pybridge.seval("(adam, obj) -> step!(adam, obj.parameters, obj.gradient)")

    model = unet.new_model().to(options.device)
    with pybridge.Objective(model, unet.loss) as objective:
        adam = pybridge.seval("Adam")(objective.parameters, rate=0.01)
        loss = float("nan")
        for index in (progress := trange(options.steps)):
            loss = objective(*unet.volumes(index, options.size))
            step(adam, objective)
            progress.set_postfix(loss=f"{loss:.4f}", refresh=False)
    print(f"final loss: {loss}")


if __name__ == "__main__":
    main()
