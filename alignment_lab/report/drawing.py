"""A chart as a matplotlib Figure, and as files."""

from collections.abc import Mapping, Sequence
from math import ceil
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import FixedFormatter, FixedLocator

from alignment_lab.report import plots
from alignment_lab.report.charts import Chart
from alignment_lab.storage import replacing

_WIDTH = 9.0
_LINE = 0.17
"""The height of a line of text. Like the width, it is in inches."""
STYLE: list[Any] = [
    "default",
    {
        "font.size": 9,
        "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlesize": 10,
        "axes.titley": 1.0,
        "axes.formatter.useoffset": False,
        "xtick.labelsize": 8,
        "ytick.labelsize": 8,
        "legend.frameon": False,
        "figure.dpi": 200,
        "svg.fonttype": "none",
        "svg.hashsalt": "alignment-lab",
        "pdf.fonttype": 42,
    },
]
_SAVING: Mapping[str, dict[str, Any]] = {
    ".png": {"pil_kwargs": {"compress_level": 1}},
    ".svg": {"metadata": {"Date": None}},
    ".pdf": {"metadata": {"CreationDate": None}},
}


def save(chart: Chart, paths: Sequence[Path]) -> None:
    """Write the chart in the format of each path. The user's matplotlib settings are not used or changed."""
    with matplotlib.style.context(STYLE):
        figure = draw(chart)
        for path in paths:
            with replacing(path) as draft:
                figure.savefig(draft, **_SAVING[path.suffix])


def draw(chart: Chart) -> Figure:
    count = len(chart.panels)
    columns = 3 if count in (5, 6, 9) else min(count, 4)
    rows = ceil(count / columns)
    figure = FigureCanvasAgg(Figure()).figure
    grid = figure.add_gridspec(rows, columns)
    legend: dict[str, Artist] = {}
    for index, panel in enumerate(chart.panels):
        ax = figure.add_subplot(grid[index])
        ax.locator_params(nbins=3 if panel.rows else 4, steps=[1, 2, 5, 10])
        panel.draw(ax, leftmost=index % columns == 0)
        if panel.x_label in (below.x_label for below in chart.panels[index + columns :: columns]):
            ax.set_xlabel("")
        _fix_ticks(ax.xaxis)
        _fix_ticks(ax.yaxis)
        legend |= {label: handle for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)}

    title = plots.literal(chart.title, 100)
    figure.suptitle(title, size=10.5)
    height = rows * _panel_height(chart, columns) + 1.2 * _LINE * _lines([title])
    if legend:
        longest = max(len(line) for label in legend for line in label.splitlines())
        across = min(len(legend), 115 // (longest + 9))
        figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=across)
        height += ceil(len(legend) / across) * (_LINE * _lines(list(legend)) + 0.04) + 0.1
    figure.set_size_inches(_WIDTH, height)
    # A figure that kept the engine would be laid out again for each format.
    ConstrainedLayoutEngine(w_pad=0.08, h_pad=0.06).execute(figure)
    return figure


def _fix_ticks(axis: Axis) -> None:
    """Settle an axis now. Otherwise matplotlib works out its ticks again whenever it measures or draws."""
    low, high = sorted(axis.get_view_interval())
    places = axis.get_majorticklocs()
    labels = axis.get_major_formatter().format_ticks(list(places))
    shown = {place: label for place, label in zip(places, labels, strict=True) if low <= place <= high}
    axis.set_major_locator(FixedLocator(list(shown)))
    axis.set_major_formatter(FixedFormatter(list(shown.values())))
    if not axis.get_label_text():
        axis.set_label_coords(0, 0)


def _panel_height(chart: Chart, columns: int) -> float:
    """Return the height of a panel together with its title and its labels."""
    first = chart.panels[0]
    text = 0.55 + _LINE * _lines([plots.literal(panel.title, plots.TITLE_WIDTH) for panel in chart.panels])
    if first.rows:
        series = first.data["series"].nunique() if "series" in first.data else 1
        pitch = max(_LINE * _lines([plots.literal(name) for name in first.rows]) + 0.12, 0.1 * series + 0.16)
        return text + max(pitch * len(first.rows), 0.6)
    if "tick" in first.data:  # Long values of a swept key are written vertically.
        text += 0.07 * min(first.data["tick"].str.len().max(), 24)
    return text + (1.8 if columns > 2 else 3.0)


def _lines(texts: Sequence[str]) -> int:
    return max(text.count("\n") + 1 for text in texts)
