"""Train one 3D UNet in PyTorch, in Lux, and with PyTorch's gradients and Julia's Adam.

Each run is a fresh process. A way whose packages are not in JULIA_PROJECT is left out.
"""

import argparse
import json
import os
import platform
import sys
import tempfile
from pathlib import Path

import psutil
import torch
from tqdm import tqdm

from benchmarks.children import missing_packages
from benchmarks.unet import analysis, display
from benchmarks.unet.model import write_inputs
from benchmarks.unet.runs import WAYS, Result, run, summarise
from pybridge._governor.budget import parse_budget

RATE = 1e-3


def size(text: str) -> tuple[int, ...]:
    lengths = tuple(map(int, text.lower().replace("\N{MULTIPLICATION SIGN}", "x").split("x")))
    if len(lengths) not in (1, 3) or min(lengths) < 1:
        raise argparse.ArgumentTypeError(f"write a size as 64 or as 64x64x32, not {text}")
    return lengths * (3 // len(lengths))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--sizes", type=size, nargs="+", default=[(n,) * 3 for n in (32, 64, 96)])
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--depth", type=int, default=3, help="levels of resolution")
    add("--width", type=int, default=8, help="channels at the finest level")
    add("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    add("--tunings", nargs="+", choices=("default", "tuned"), default=["default", "tuned"])
    add("--steps", type=int, default=6)
    add("--repeats", type=int, default=3)
    add("--threads", type=int, default=1)
    add("--cap", help="of a run's resident size, such as 8GiB; by default 80%% of what is free")
    add("--out", type=Path, default=Path("build/unet"), help="folder for the JSON, table and plot")
    options = parser.parse_args()
    if min(options.depth, options.width, options.repeats, options.threads, options.steps - 1) < 1:
        parser.error("--steps must be at least 2, and the other counts at least 1")
    multiple = 2 ** (options.depth - 1)
    if any(length % multiple for each in options.sizes for length in each):
        parser.error(f"with --depth {options.depth}, each length must be a multiple of {multiple}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device. Use --device cpu")
    memory = psutil.virtual_memory()
    try:
        cap = options.cap and parse_budget(options.cap, "--cap").bytes_of(memory.total)
    except ValueError as error:
        parser.error(str(error))
    options.cap = cap or memory.available * 4 // 5
    return options


def choose_variants(options: argparse.Namespace) -> tuple[list[tuple[str, bool]], list[str]]:
    """The pairs of a way and whether it is tuned, and a note on each way that is left out."""
    variants, notes = [], []
    for name in dict.fromkeys(options.ways):
        way = WAYS[name]
        needed = way.needs(options.device)
        if needed and (missing := missing_packages(*needed)):
            notes.append(f"Left out {way.label}: the Julia project lacks {', '.join(missing)}.")
            continue
        tunings = [tuning == "tuned" for tuning in dict.fromkeys(options.tunings)]
        variants += [(name, tuned) for tuned in tunings if way.tunable or not tuned]
    return variants, notes


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    names = [x for x in info.read_text().splitlines() if "model name" in x] if info.exists() else []
    name = names[0].partition(": ")[2] if names else platform.processor()
    return f"{name}, {os.cpu_count()} cores"


def main() -> None:
    options = parse()
    variants, notes = choose_variants(options)
    print(*notes, sep="\n", end="\n" * bool(notes), file=sys.stderr)
    if not variants:
        sys.exit("No way is left to run.")
    options.out.mkdir(parents=True, exist_ok=True)
    shared = {
        name: getattr(options, name) for name in ("device", "depth", "width", "steps", "threads")
    }
    total = len(options.sizes) * len(variants) * options.repeats * options.steps
    progress = tqdm(total=total, unit="step", disable=None)
    rows = []
    for each in options.sizes:
        results: dict[tuple[str, bool], list[Result]] = {variant: [] for variant in variants}
        with tempfile.TemporaryDirectory() as folder:
            parameters = write_inputs(Path(folder), each, options.depth, options.width)
            # In turns, so that a change in the machine's speed reaches every way.
            for way, tuned in variants * options.repeats:
                earlier, due = results[way, tuned], progress.n + options.steps
                progress.set_description(f"{WAYS[way].label} at {display.size_text(each)}")
                if not any(result["out_of_memory"] for result in earlier):
                    settings = shared | {"way": way, "tuned": tuned, "size": each, "rate": RATE}
                    earlier.append(run(Path(folder), settings, options.cap, progress.update))
                progress.update(due - progress.n)
        for (way, tuned), repeats in results.items():
            label = WAYS[way].label + ", tuned" * tuned
            rows.append(
                {"way": way, "tuned": tuned, "label": label, "size": each, **summarise(repeats)}
            )
        # After each size, so that an interrupted run keeps what it has.
        predicted, machine = analysis.predictions(rows), hardware(options.device)
        data = shared | {"hardware": machine, "parameters": parameters, "repeats": options.repeats}
        data |= {"cap": options.cap, "notes": notes, "rows": rows, "predictions": predicted}
        (options.out / "unet.json").write_text(json.dumps(data, indent=1))
    progress.close()

    title = f"3D UNet, {parameters:,} parameters, on {machine}"
    if options.device == "cpu":
        notes.append("These are CPU figures. They say nothing about a GPU.")
    text = "\n\n".join([title, display.tables(rows, predicted), *notes])
    (options.out / "unet.md").write_text(text + "\n", encoding="utf-8")
    print(text)
    if any(not row["out_of_memory"] for row in rows):
        display.plot(rows, title, options.out / "unet.png")
    if wrong := analysis.disagreements(rows):
        sys.exit("The ways did not compute the same thing:\n" + "\n".join(wrong))


if __name__ == "__main__":
    main()
