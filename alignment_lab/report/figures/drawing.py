"""Charts drawn with matplotlib."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import ceil, log2, sqrt
from pathlib import Path
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from alignment_lab.eval.intervals import wilson_95
from alignment_lab.report.figures.canvas import (
    LINE,
    POINTS,
    Cell,
    canvas,
    folded,
    line_count,
    panel_width,
    styled,
    text_width,
)
from alignment_lab.report.figures.charts import (
    GREY,
    INK,
    Categories,
    Chart,
    Curves,
    Diagram,
    Mark,
    Plot,
    Reliability,
    Strip,
)
from alignment_lab.report.layout import grouped
from alignment_lab.storage import replacing

_WHISKER: dict[str, Any] = {"color": "black", "linewidth": 0.8, "marker": "|", "markersize": 4}
_REPEAT: dict[str, Any] = {"color": "black", "linestyle": "", "marker": "o", "markersize": 3, "mfc": "white"}
_OPTIONS: Mapping[str, dict[str, Any]] = {
    ".png": {"pil_kwargs": {"compress_level": 1}},
    ".svg": {"metadata": {"Date": None}},
    ".pdf": {"metadata": {"CreationDate": None}},
}
_GAP = float("nan")


def save(chart: Chart, paths: Sequence[Path]) -> None:
    with styled():
        figure = draw(chart)
        for path in paths:
            with replacing(path) as draft:
                figure.savefig(draft, **_OPTIONS[path.suffix])


def draw(chart: Chart) -> Figure:
    match chart.content:
        case Categories():
            return _categories(chart.title, chart.content)
        case Curves():
            return _curves(chart.title, chart.content)
        case Reliability():
            return _reliability(chart.title, chart.content)


def _look(mark: Mark, **changes: Any) -> dict[str, Any]:
    look = {"color": mark.colour, "marker": mark.marker, "linestyle": mark.dash, "linewidth": 1.3}
    return look | {"markersize": mark.size, "mfc": "white" if mark.hollow else mark.colour} | changes


def _boxes(axes: Axes, boxes: Sequence[tuple[float, float, float, float]], **look: Any) -> None:
    """Each is left, right, bottom and top."""
    corners = [[(x0, y0), (x1, y0), (x1, y1), (x0, y1)] for x0, x1, y0, y1 in boxes]
    axes.add_collection(PolyCollection(corners, linewidths=0, **look), autolim=False)


def _categories(title: str, content: Categories) -> Figure:
    names = [folded(name, 2.8) for name in content.names]
    points = [point for strip in content.strips for point in strip.points]
    marks = list(dict.fromkeys(point.mark for point in points)) if content.style != "bars" else []
    dash = {} if content.style == "chain" else {"linestyle": ""}
    legend: dict[str, Artist] = {mark.label: Line2D([], [], **_look(mark, **dash)) for mark in marks}
    for mark, _ in (reference for strip in content.strips for reference in strip.references):
        legend[mark.label] = Line2D([], [], **_look(mark))
    if any(point.interval for point in points):
        legend["95% interval over questions"] = Line2D([], [], **_WHISKER)
    if any(point.repeats for point in points):
        legend[content.repeats] = Line2D([], [], **_REPEAT)
    pitch = max(LINE * line_count(names) + 0.14, 0.1 * len(marks) + 0.16)
    cell = Cell(max(pitch * len(names), 0.6), 0.36, 0.28, 0.32, max(map(text_width, names)) - 0.2)
    figure, panels = canvas(title, len(content.strips), len(content.strips), cell, legend)
    for axes, strip in zip(panels, content.strips, strict=True):
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.set_yticks([])
        _strip(axes, strip, marks, content.style)
    panels[0].set_yticks(range(len(names)), names, size=POINTS)
    return figure


def _strip(axes: Axes, strip: Strip, marks: Sequence[Mark], style: str) -> None:
    shifts = {mark: 0.7 * ((index + 0.5) / len(marks) - 0.5) for index, mark in enumerate(marks)}
    placed = [(point, point.place + shifts.get(point.mark, 0.0)) for point in strip.points]
    if style == "bars":
        bars = [(0.0, point.value, y - 0.35, y + 0.35) for point, y in placed]
        _boxes(axes, bars, facecolors=[point.mark.colour for point in strip.points])
    else:
        bands = [
            (0.0, 2.0, place - 0.5, place + 0.5) for place in {p.place for p in strip.points} if place % 2
        ]
        _boxes(axes, bands, facecolors="#F2F2F2")
        for same in grouped(placed, lambda each: each[0].mark):
            look = _look(same[0][0].mark, **({} if style == "chain" else {"linestyle": ""}))
            axes.plot([point.value for point, _ in same], [y for _, y in same], zorder=3, **look)
    ends = [(x, y) for point, y in placed if point.interval for x in (*point.interval, _GAP)]
    repeats = [(x, y + (0.2 if point.interval else 0.0)) for point, y in placed for x in point.repeats]
    for dots, look in ((ends, _WHISKER), (repeats, _REPEAT | {"zorder": 4})):
        if dots:
            axes.plot(*zip(*dots, strict=True), **look)
    for mark, value in strip.references:
        axes.axvline(value, **_look(mark, linewidth=1.0))
    values = [x for x, _ in ends + repeats if x == x] + [value for _, value in strip.references]
    most = strip.limit or max(0.01, *values, *(point.value for point in strip.points))
    axes.set_xlim(0, 1.04 * most)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_title(strip.title)


def _curves(title: str, content: Curves) -> Figure:
    first = content.plots[0]
    marks = [*(trace.mark for trace in first.traces), *(mark for mark, _ in first.references)]
    legend: dict[str, Artist] = {mark.label: Line2D([], [], **_look(mark)) for mark in marks}
    figure, panels = canvas(title, len(content.plots), 3, Cell(1.7, 0.62, 0.28, 0.5), legend)
    for axes, plot in zip(panels, content.plots, strict=True):
        _plot(axes, plot)
    return figure


def _plot(axes: Axes, plot: Plot) -> None:
    """Checkpoints double in step, and drift grows as the square of a change: each scale undoes that."""
    for trace in plot.traces:
        x = [log2(1 + step) for step in trace.x] if plot.over_steps else [*map(sqrt, trace.x)]
        look = {"alpha": 0.35, "linewidth": 0.7, "marker": ""} if trace.faint else {}
        axes.plot(x, trace.y, **_look(trace.mark, **look))
    for mark, value in plot.references:
        axes.axhline(value, zorder=1, **_look(mark, linewidth=1.0))
    if plot.over_steps:
        doublings = int(log2(max(max(trace.x) for trace in plot.traces)))
        steps = [0, *(2**power for power in range(doublings, -1, -ceil((doublings + 1) / 6)))]
        axes.set_xticks([log2(1 + step) for step in steps], map(str, steps))
    else:
        most = max(0.001, *(max(trace.x) for trace in plot.traces))
        drifts = [0.0, *(float(f"{most * share:.1g}") for share in (0.08, 0.35, 0.9))]
        axes.set_xticks([*map(sqrt, drifts)], [f"{drift:g}" for drift in drifts])
    low, high = axes.get_ylim()
    if high - low < 0.02:  # or a change in the fourth decimal would fill the panel
        axes.set_ylim(max(low - 0.01, -0.001), high + 0.01)
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.set_title(plot.y_title)
    axes.set_xlabel("step (log scale)" if plot.over_steps else f"{plot.x_title} (square-root scale)")


def _reliability(title: str, content: Reliability) -> Figure:
    count = len(content.diagrams)
    columns = 3 if count in (5, 6, 9) else min(count, 4)
    room = Cell(0, left=0.22, above=0, below=0.45, indent=0.35, widest=2.8)
    width = panel_width(columns, room)
    titles = [f"{folded(each.title, width)}\nECE {each.ece:.3f}" for each in content.diagrams]
    legend: dict[str, Artist] = {
        "accuracy in the bin, with its count above": Line2D([], [], color=GREY, marker="o", markersize=3.5),
        "95% interval": Patch(color=GREY, alpha=0.25, linewidth=0),
        "calibrated": Line2D([], [], color=INK, linestyle=":", linewidth=1.0),
    }
    cell = replace(room, height=1.05 * width, above=LINE * line_count(titles) + 0.12)
    figure, panels = canvas(title, count, columns, cell, legend)
    for index, (axes, diagram) in enumerate(zip(panels, content.diagrams, strict=True)):
        _diagram(axes, diagram)
        axes.set_title(titles[index], size=POINTS)
        if index % columns == 0:
            axes.set_yticks([0, 0.5, 1], ["0", "0.5", "1"])
            axes.set_ylabel("accuracy")
        if index + columns >= count:
            axes.set_xlabel(content.x_title)
    return figure


def _diagram(axes: Axes, diagram: Diagram) -> None:
    edges, counts, accuracy = (diagram.bins[key] for key in ("edges", "counts", "accuracy"))
    used = [index for index, count in enumerate(counts) if count]
    bands = [(edges[i], edges[i + 1], *wilson_95(accuracy[i], counts[i])) for i in used]
    _boxes(axes, bands, facecolors=diagram.colour, alpha=0.25)
    axes.plot([0, 1], [0, 1], color=INK, linestyle=":", linewidth=1.0)
    x, y = ([_GAP if v is None else v for v in diagram.bins[key]] for key in ("confidence", "accuracy"))
    axes.plot(x, y, color=diagram.colour, marker="o", markersize=3.5, linewidth=1.3)
    for i in used:
        middle = (edges[i] + edges[i + 1]) / 2
        axes.text(middle, 1.04, str(counts[i]), ha="center", va="bottom", rotation=90, size=7, color=INK)
    axes.set(xlim=(0, 1.02), ylim=(-0.02, 1.07 + 0.045 * len(str(sum(counts)))), yticks=[])
    axes.set_xticks([0, 0.5, 1], ["0", "0.5", "1"])
    axes.spines["left"].set_bounds(-0.02, 1)
