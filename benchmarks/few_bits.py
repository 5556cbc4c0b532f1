"""Fine-tune pretrained distilgpt2 in float32, in plain bfloat16 and in few bits.

The text is Python's language reference, from its standard library. Its last tenth is held out.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import pybridge
from benchmarks.children import ROOT

MODEL, LENGTH, BATCH, HELD_OUT = "distilbert/distilgpt2", 128, 2, 32

LION = """
function (x, dx, state; lr)
    mean = get!(() -> zero(x), state, "mean")
    @. x -= Float32(lr) * sign(0.9f0 * mean + 0.1f0 * dx)
    @. mean = 0.99f0 * mean + 0.01f0 * dx
    return nothing
end
"""
RULES = {"AdamW": ("adamw!", 2e-5), "Lion": (LION, 1.5e-5)}
WAYS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "float32": (torch.float32, {}),
    "bfloat16": (torch.bfloat16, {}),
    "bfloat16, `master_bits=24, state_bits=8`": (
        torch.bfloat16,
        {"master_bits": 24, "state_bits": 8},
    ),
}


def windows() -> tuple[torch.Tensor, torch.Tensor]:
    """To train on, and held out. Topics repeat each other, so each paragraph is taken once."""
    paragraphs = dict.fromkeys(x for text in topics.values() for x in text.split("\n\n"))
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer("\n\n".join(paragraphs), verbose=False).input_ids)
    rows = tokens.unfold(0, LENGTH, LENGTH)
    cut = len(rows) * 9 // 10
    return rows[:cut], rows[cut:][:: max(1, (len(rows) - cut) // HELD_OUT)][:HELD_OUT]


@torch.no_grad()
def held_out_loss(model: Any, rows: torch.Tensor) -> float:
    """In float32 whatever the model's type was, so that only its weights are compared."""
    model.float()
    return float(torch.stack([model(x, labels=x).loss for x in rows.split(BATCH)]).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    pybridge.include(ROOT / "examples/adamw.jl")
    train, held_out = (rows.to(options.device) for rows in windows())
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(0))
    batches = train[order].split(BATCH)

    def load(dtype: torch.dtype) -> Any:  # It comes in eval mode, and so has no dropout.
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
        return model.to(options.device, dtype)

    print(f"Held-out loss before: {held_out_loss(load(torch.float32), held_out):.4f}\n")
    print("| Rule | Model | Held-out loss | Above float32's |\n|---|---|---|---|", flush=True)
    for name in options.rules:
        (code, lr), losses = RULES[name], []
        for way, (dtype, bits) in WAYS.items():
            model, rule = load(dtype), pybridge.seval(code)
            optimizer = pybridge.JuliaOptimizer(
                model.parameters(), rule, on_device=True, lr=lr, **bits
            )
            for step in range(options.steps):
                x = batches[step % len(batches)]
                model(x, labels=x).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            losses.append(held_out_loss(model, held_out))
            print(
                f"| {name} | {way} | {losses[-1]:.4f} | {losses[-1] / losses[0] - 1:.2%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
