"""The results as Markdown tables and as a plot."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.unet.analysis import Row

MIB = 2**20


def size_text(size: Sequence[int]) -> str:
    return f"{size[0]}³" if len(set(size)) == 1 else "\N{MULTIPLICATION SIGN}".join(map(str, size))


def _markdown(headings: list[str], rows: Iterable[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _measured(row: Row) -> list[str]:
    if row["out_of_memory"]:
        return ["", "out of memory", "", "", "", "", ""]
    names = ("baseline", "peak", "kept", "allocated", "largest")
    memory = [f"{row[name] / MIB:,.0f}" if name in row else "" for name in names]
    return [*memory, f"{row['first_step_seconds']:.1f}", f"{row['step_seconds']:.3g}"]


def tables(rows: list[Row], predicted: list[Row]) -> str:
    headings = [
        "Size",
        "Way",
        "Baseline",
        "Peak",
        "Kept",
        "Allocated",
        "Largest",
        "First s",
        "Step s",
    ]
    parts = [
        _markdown(headings, ([size_text(r["size"]), r["label"], *_measured(r)] for r in rows)),
        "Memory is in MiB, and the peak is over the baseline.",
    ]
    if predicted:
        target, held_out = size_text(predicted[0]["size"]), "Error on a size left out of the fit"
        lines = (
            [
                row["label"],
                f"{row['predicted_peak'] / 2**30:,.0f}",
                f"{row['held_out_error']:+.0%} at {size_text(row['held_out_size'])}",
            ]
            for row in predicted
        )
        parts.append(_markdown(["Way", f"Predicted peak at {target}, GiB", held_out], lines))
    else:
        parts.append("There is no prediction: it takes three sizes.")
    last = {row["label"]: row for row in rows if not row["out_of_memory"]}
    notes = []
    for label, row in last.items():
        share = (
            f", whose workspace is {row['workspace']:.0%} of the bytes allocated"
            if "workspace" in row
            else ""
        )
        notes.append(
            f"- {label}: {row['versions']}; {row['threads']} thread(s); convolutions at "
            f"{size_text(row['size'])} by {row['backend']}{share}."
        )
    return "\n\n".join([*parts, "\n".join(notes)])


def plot(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = {"peak": ("peak over baseline, MiB", MIB), "step_seconds": ("steady step, s", 1)}
    ways = list(dict.fromkeys(row["way"] for row in rows))
    sizes = {math.prod(row["size"]): size_text(row["size"]) for row in rows}
    for axes, (name, (caption, unit)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for label in dict.fromkeys(row["label"] for row in rows):
            own = [row for row in rows if row["label"] == label and not row["out_of_memory"]]
            if not own:
                continue
            index = ways.index(own[0]["way"])
            axes.plot(
                [math.prod(row["size"]) for row in own],
                [max(row[name] / unit, 1e-3) for row in own],
                color=f"C{index}",
                marker="ox^s"[index],
                markerfacecolor="none",
                linestyle="--" if own[0]["tuned"] else "-",
                label=label,
            )
        axes.set(xscale="log", yscale="log", xlabel="volume", ylabel=caption)
        axes.set_xticks(list(sizes), list(sizes.values()))
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(title)
    figure.savefig(path, dpi=110)
