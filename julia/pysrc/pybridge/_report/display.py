"""A report as text, as rich tables, and as HTML."""

import html
import io
import shutil
import textwrap
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from pybridge._governor.budget import format_bytes

_MOST_HOLDERS, _LONGEST_CURE = 12, 500
Grid = tuple[tuple[str, ...], list[tuple[str, ...]]]  # headings and rows
_TEXT_COLUMNS = ("device", "holder", "cure")


def _describe(holder: Any) -> str:
    lines = [holder.name]
    if holder.graph_bytes:
        lines.append(f"  {format_bytes(holder.graph_bytes)} in autograd graphs")
    if holder.base_bytes > holder.nbytes / 100:
        lines.append(f"  {format_bytes(holder.base_bytes)} pinned by views")
    if holder.largest != holder.name:
        lines.append(f"  largest: {holder.largest}")
    if holder.made_at:
        lines.append(f"  made at {holder.made_at}")
    return "\n".join(lines)


def _shortened(cure: str) -> str:
    return textwrap.shorten(cure, _LONGEST_CURE, placeholder=" ... (the rest is in .holders)")


def _grids(report: Any) -> list[Grid]:
    devices: list[tuple[str, ...]] = []
    for use in report.devices:
        sizes = [format_bytes(n) for n in (use.in_use, use.held_by_julia, use.queued, use.cached)]
        rest = format_bytes(use.rest)
        if use.other_processes is not None:
            rest += f"\n({format_bytes(use.other_processes)} other processes)"
        devices.append((use.device, *sizes, rest))
    least = min(2**10, sum(holder.nbytes for holder in report.holders) / 1000)
    shown = [holder for holder in report.holders[:_MOST_HOLDERS] if holder.nbytes >= least]
    more = report.holders[len(shown) :]
    holders: list[tuple[str, ...]] = [
        (_describe(h), h.device, format_bytes(h.nbytes), _shortened(h.cure)) for h in shown
    ]
    if more:
        total = format_bytes(sum(holder.nbytes for holder in more))
        holders.append((f"{len(more)} more", "", total, "see .holders"))
    grids: list[Grid] = [
        (("device", "in use", "held by Julia", "queued", "torch's cache", "the rest"), devices),
        (("holder", "device", "size", "cure"), holders),
    ]
    return [grid for grid in grids if grid[1]]


def as_tables(report: Any) -> Group:
    tables = []
    for headings, rows in _grids(report):
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for heading in headings:
            text = heading in _TEXT_COLUMNS
            table.add_column(heading, justify="left" if text else "right", overflow="fold")
        for row in rows:
            table.add_row(*map(Text, row))  # as Text, so that `outputs[i]` is not read as markup
        tables.append(table)
    return Group(*tables)


def as_text(report: Any) -> str:
    text = io.StringIO()
    width = max(shutil.get_terminal_size((100, 0)).columns, 60)
    Console(file=text, width=width, color_system=None, force_jupyter=False).print(as_tables(report))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).strip("\n")


def as_html(report: Any) -> str:
    def line(tag: str, headings: tuple[str, ...], cells: tuple[str, ...]) -> str:
        return "".join(
            f'<{tag} style="white-space: pre-wrap; vertical-align: top; padding: 0.3em 0.8em; '
            f'text-align: {"left" if heading in _TEXT_COLUMNS else "right"}">'
            f"{html.escape(cell)}</{tag}>"
            for heading, cell in zip(headings, cells, strict=True)
        )

    return "".join(
        f"<table><thead><tr>{line('th', headings, headings)}</tr></thead><tbody>"
        + "".join(f"<tr>{line('td', headings, row)}</tr>" for row in rows)
        + "</tbody></table>"
        for headings, rows in _grids(report)
    )
