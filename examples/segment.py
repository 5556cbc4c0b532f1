"""Train MONAI's UNet to find grey and white matter in an MRI volume, with the AdamW in adamw.jl."""

import argparse
from pathlib import Path

import brain
from tqdm import trange

import pybridge


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--size", type=int, default=48, help="a patch's side, a multiple of 8")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", default="build/segmentation.png", help="where the picture goes")
    options = parser.parse_args()
    try:
        data = brain.Brain(options.size)
    except ValueError as error:
        parser.error(str(error))

    pybridge.include(Path(__file__).with_name("adamw.jl"))
    with pybridge.Objective(brain.new_model().to(options.device), brain.loss) as objective:
        step = pybridge.seval("adamw_for")(objective, lr=3e-3)
        for index in (progress := trange(options.steps)):
            progress.set_postfix(loss=objective(*data.batch(index)), refresh=False)
            step()
        loss = objective.evaluate(*data.held_out, score=True)
        scores = objective.metrics
    data.draw(scores["found"], options.out)
    print(f"held-out Dice: grey {scores['grey']:.3f}, white {scores['white']:.3f}")
    print(f"picture: {options.out}\nfinal loss: {loss}")


if __name__ == "__main__":
    main()
