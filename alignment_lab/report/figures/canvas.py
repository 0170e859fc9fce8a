"""A page of panels under a title and over a legend, laid out in inches from the size of its text.

matplotlib's own layout engines draw a figure twice more to do this, which doubles the cost of a report.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from math import ceil
from textwrap import wrap
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

WIDTH, EDGE = 9.0, 0.15
POINTS, _TITLE_POINTS = 9, 11
LINE = 0.165
"""The height of a line of text."""
_LEGEND_KEY = 0.62

_STYLE: dict[Any, Any] = {
    "font.size": POINTS,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": POINTS + 1,
    "axes.titley": 1.0,
    "axes.formatter.useoffset": False,
    "xtick.labelsize": POINTS - 1,
    "ytick.labelsize": POINTS - 1,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "savefig.dpi": 200,
    "svg.fonttype": "none",
    "svg.hashsalt": "alignment-lab",
    "pdf.fonttype": 42,
}


@dataclass(frozen=True)
class Cell:
    """The height of a panel, and the room beside it for its text."""

    height: float
    left: float
    above: float
    below: float
    indent: float = 0.0
    """Further room to the left of the first column."""
    widest: float = WIDTH


@contextmanager
def styled() -> Iterator[None]:
    """matplotlib's defaults and then ours, for the block only. The user's own settings are restored."""
    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    with matplotlib.rc_context(defaults | _STYLE):
        yield


@cache
def text_width(text: str, points: float = POINTS) -> float:
    font = FontProperties(size=points)
    widths = (text_to_path.get_text_width_height_descent(line, font, False)[0] for line in text.split("\n"))
    return 1.03 * max(widths) / 72  # hinting widens text a little


def folded(text: str, room: float, points: float = POINTS) -> str:
    """On as many lines as it needs to fit `room` inches."""
    columns = len(text)
    while True:
        lines = "\n".join(wrap(text, max(columns, 1), break_on_hyphens=False))
        width = text_width(lines, points)
        if width <= room or columns <= 1:
            return lines
        columns = min(columns - 1, int(columns * room / width))


def line_count(texts: Sequence[str]) -> int:
    return max(text.count("\n") + 1 for text in texts)


def panel_width(columns: int, cell: Cell) -> float:
    return min((WIDTH - 2 * EDGE - cell.indent) / columns - cell.left, cell.widest)


def canvas(
    title: str, panels: int, columns: int, cell: Cell, legend: dict[str, Artist]
) -> tuple[Figure, list[Axes]]:
    title = folded(title, WIDTH - 2 * EDGE, _TITLE_POINTS)
    labels = [folded(label, WIDTH - 2 * EDGE - _LEGEND_KEY) for label in legend]
    widest = max(map(text_width, labels), default=0.0) + _LEGEND_KEY
    legend_rows = ceil(len(labels) / max(int((WIDTH - 2 * EDGE) / widest), 1))
    top = EDGE + 0.2 * line_count([title]) + 0.05
    row_height = cell.above + cell.height + cell.below
    height = top + ceil(panels / columns) * row_height + EDGE
    height += legend_rows * (LINE * line_count(labels or [""]) + 0.04)

    figure, width = Figure(figsize=(WIDTH, height)), panel_width(columns, cell)
    figure.text(0.5, 1 - EDGE / height, title, ha="center", va="top", size=_TITLE_POINTS)
    if labels:
        figure.legend(
            list(legend.values()), labels, loc="lower center", ncols=ceil(len(labels) / legend_rows)
        )
    found = []
    for row, column in (divmod(index, columns) for index in range(panels)):
        x = (
            (WIDTH + cell.indent - columns * (cell.left + width)) / 2
            + cell.left
            + column * (cell.left + width)
        )
        y = height - top - (row + 1) * row_height + cell.below
        found.append(figure.add_axes((x / WIDTH, y / height, width / WIDTH, cell.height / height)))
    return figure, found
