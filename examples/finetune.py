"""Fine-tune distilgpt2 on a text file, with the AdamW in adamw.jl."""

import argparse
from pathlib import Path

import language
from tqdm import trange

import pybridge


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a text file")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--length", type=int, default=128, help="tokens in a window")
    parser.add_argument("--batch", type=int, default=4, help="windows in a step")
    parser.add_argument("--rate", type=float, default=5e-5)
    parser.add_argument("--model", default=language.MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--device", default=language.default_device(), help="by default, any GPU")
    parser.add_argument("--out", help="a folder in which to save the model")
    options = parser.parse_args()
    try:
        text = language.Text(options.text, options.length, options.batch, options.model)
    except ValueError as error:
        parser.error(str(error))

    pybridge.include(Path(__file__).with_name("adamw.jl"))
    model = language.load_model(options.model).to(options.device)
    with pybridge.Objective(model, language.loss) as objective:
        step = pybridge.seval("adamw_for")(objective, lr=options.rate)
        print(f"held-out loss at the start: {objective.evaluate(text.held_out)}")
        for index in (progress := trange(options.steps)):
            objective(text.batch(index))
            step()
            progress.set_postfix(objective.metrics, refresh=False)
        loss = objective.evaluate(text.held_out)
    if options.out:
        text.save(model, options.out)
    print(f"final loss: {loss}")


if __name__ == "__main__":
    main()
