"""Each kind of plot, as a function that draws a DataFrame on an Axes in whatever style is current.

This module does not import matplotlib, so a run whose figures are unchanged never loads it.
"""

from itertools import cycle
from math import ceil, log2
from textwrap import fill
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MARKERS = "osD^vP<>Xp"
DASHES = ("-", "--", ":", "-.")
TITLE_WIDTH = 24
"""The characters in a line of a panel's title."""


def literal(text: str, width: int = 40) -> str:
    """Wrap a label, and keep matplotlib from reading it as mathematics or hiding it from the legend."""
    lines = "\n".join(fill(line, width, break_on_hyphens=False) for line in text.splitlines())
    return (" " if text.startswith("_") else "") + lines.replace("$", r"\$")


def changes(ax: "Axes", data: pd.DataFrame) -> None:
    """Draw each change as a dot on its interval. The dot is filled if the interval excludes zero."""
    ax.axvline(0, color=_ink(ax), linestyle="--", linewidth=0.8)
    ax.hlines(data["row"], data["low"], data["high"], colors=data["colour"].tolist(), linewidth=2)
    faces = [row.colour if row.excludes_zero else ax.get_facecolor() for row in data.itertuples()]
    ax.scatter(data["value"], data["row"], facecolors=faces, edgecolors=data["colour"].tolist(), zorder=3)
    low, high = ax.get_xlim()
    ax.set_xlim(min(low, -0.005), max(high, 0.005))  # Or rounding error would fill the panel.


def bars(ax: "Axes", data: pd.DataFrame) -> None:
    """Draw a bar for each row. A value that has no `row` is a reference, and is drawn as a line."""
    references, data = data[data["row"].isna()], data.dropna(subset="row")
    ax.barh(data["row"], data["value"], height=0.7, color=data["colour"].tolist())
    for reference, dash in zip(references.itertuples(), cycle(DASHES[1:])):
        ax.axvline(
            reference.value, color=_ink(ax), linestyle=dash, linewidth=1, label=literal(reference.label)
        )
    _uncertainty(ax, data)


def dots(ax: "Axes", data: pd.DataFrame) -> None:
    """Draw each `series` in its own colour and marker, a little apart within each row."""
    order, names = pd.factorize(data["series"])
    data = data.assign(row=data["row"] + 0.7 * ((order + 0.5) / len(names) - 0.5))
    for edge in np.arange(0.5, data["row"].max() - 0.5):
        ax.axhline(edge, color=_ink(ax), linewidth=0.5, alpha=0.3)
    for name, points in data.groupby("series", sort=False):
        first = points.iloc[0]
        look = {"color": first["colour"], "marker": first["marker"], "linestyle": first["dash"]}
        ax.plot(points["value"], points["row"], label=literal(str(name)), markersize=5, zorder=3, **look)
    _uncertainty(ax, data)


def curves(ax: "Axes", data: pd.DataFrame) -> None:
    """Draw `y` over the steps. Checkpoints double in step, so the scale is logarithmic."""
    _trainings(ax, data.assign(x=data["step"]))
    doublings = int(log2(data["step"].max()))
    steps = [0, *reversed([2**power for power in range(doublings, -1, -ceil((doublings + 1) / 6))])]
    ax.set_xscale("function", functions=(np.log1p, np.expm1))
    _set_ticks(ax, steps, [str(step) for step in steps])
    ax.set_xlim(-0.15, 1.25 * data["step"].max())


def paths(ax: "Axes", data: pd.DataFrame) -> None:
    """Draw `y` against drift. Drift grows as the square of a change, which the scale undoes."""
    _trainings(ax, data.assign(x=data["drift"]))
    most = max(0.001, data["drift"].max())
    ax.set_xscale("function", functions=(lambda x: np.sign(x) * np.abs(x) ** 0.5, lambda x: x * np.abs(x)))
    drifts = [0.0, *(float(f"{most * share:.1g}") for share in (0.08, 0.35, 0.9))]
    _set_ticks(ax, drifts, [f"{drift:g}" for drift in drifts])
    ax.set_xlim(-0.002 * most, 1.15 * most)


def sweep(ax: "Axes", data: pd.DataFrame) -> None:
    """Draw each series of changes against `x`, whose values are written as `tick`."""
    ax.axhline(0, color=_ink(ax), linewidth=0.8)
    for (name, points), marker in zip(data.groupby("series", sort=False), cycle(MARKERS)):
        colour = points["colour"].iloc[0]
        ax.plot(points["x"], points["value"], color=colour, marker=marker, label=literal(str(name)))
        ax.vlines(points["x"], points["low"], points["high"], color=colour, linewidth=1)
    if data["x"].min() > 0 and data["x"].max() >= 10 * data["x"].min():
        ax.set_xscale("log")
    ticks = data.drop_duplicates("x")
    _set_ticks(ax, ticks["x"].tolist(), [literal(tick, 24) for tick in ticks["tick"]])
    if ticks["tick"].str.len().sum() > 16:
        ax.tick_params(axis="x", labelrotation=90)


def reliability(ax: "Axes", data: pd.DataFrame) -> None:
    """Draw accuracy against confidence. A single model also gets each bin's interval and count."""
    ax.plot([0, 1], [0, 1], color=_ink(ax), linestyle=":", linewidth=1, label="perfect calibration")
    single = data["label"].nunique() == 1
    for (name, bins), marker in zip(data.groupby("label", sort=False), cycle(MARKERS)):
        look = {"color": bins["colour"].iloc[0], "marker": marker, "markersize": 3.5, "linewidth": 1.3}
        ax.plot(bins["confidence"], bins["accuracy"], label=None if single else literal(str(name)), **look)
    top = 1.02
    if single:
        low, high = (np.repeat(data[end].to_numpy(), 2) for end in ("low", "high"))
        edges = data[["left", "right"]].to_numpy().ravel()
        ax.fill_between(edges, low, high, color=data["colour"].iloc[0], alpha=0.25, linewidth=0)
        for row in data[data["questions"] > 0].itertuples():
            middle = (row.left + row.right) / 2
            ax.text(
                middle, 1.04, str(row.questions), ha="center", rotation=90, size="x-small", in_layout=False
            )
        top = 1.07 + 0.05 * len(str(data["questions"].sum()))
    ax.set(xlim=(0, 1.02), ylim=(-0.02, top))
    ax.locator_params(nbins=3, steps=[5, 10])


def risk_coverage(ax: "Axes", data: pd.DataFrame) -> None:
    """Draw the error against the share answered, with a dot at each method's threshold."""
    for (name, points), marker in zip(data.groupby("label", sort=False), cycle(MARKERS)):
        colour, curve, chosen = points["colour"].iloc[0], points[~points["chosen"]], points[points["chosen"]]
        ax.plot(curve["answered"], curve["error"], color=colour, linewidth=1.3, label=literal(str(name)))
        ax.plot(chosen["answered"], chosen["error"], color=colour, marker=marker, linestyle="", zorder=3)
    for limit in data["limit"].dropna().unique():
        ax.axhline(limit, color=_ink(ax), linestyle=":", linewidth=1, label=f"maximum error {limit:g}")
    ax.set_xlim(0, 1.02)
    ax.set_ylim(bottom=0)


def _trainings(ax: "Axes", data: pd.DataFrame) -> None:
    """Draw each scheme's mean over its seeds, at the steps that all of them have, and each seed faintly."""
    markers = cycle(MARKERS)
    for scheme, variants in data.groupby("kind", sort=False):
        for (name, rows), dash in zip(variants.groupby("label", sort=False), cycle(DASHES)):
            look: dict[str, Any] = {"color": rows["colour"].iloc[0], "linestyle": dash}
            if (seeds := rows["seed"].nunique()) > 1:
                for _, seed in rows.groupby("seed"):
                    ax.plot(seed["x"], seed["y"], alpha=0.35, linewidth=0.7, **look)
                steps = rows.groupby("step")[["x", "y"]]
                rows = steps.mean()[steps.size() == seeds]
            # A Mixed scheme often retraces its Format scheme, which shows only if its markers are larger.
            large = str(scheme).endswith("-format")
            look |= {"markersize": 6.5, "fillstyle": "none"} if large else {"markersize": 3.5}
            ax.plot(
                rows["x"], rows["y"], marker=next(markers), linewidth=1.3, label=literal(str(name)), **look
            )
    start = data["y"].iloc[0]
    ax.axhline(start, color=_ink(ax), linestyle=":", linewidth=1, zorder=1, label="before training")
    low, high = ax.get_ylim()
    if high - low < 0.02:  # Or a change in the fourth decimal would fill the panel.
        ax.set_ylim(low - 0.01, high + 0.01)


def _uncertainty(ax: "Axes", data: pd.DataFrame) -> None:
    """Draw the intervals over questions, and a dot for each seed or draw."""
    if data["low"].notna().any():
        ax.hlines(data["row"], data["low"], data["high"], color=_ink(ax), linewidth=0.8, label="95% interval")
    repeats = [
        (value, row.row if pd.isna(row.low) else row.row + 0.2)
        for row in data.itertuples()
        for value in row.repeats
    ]
    if repeats:
        look: dict[str, Any] = {"color": _ink(ax), "markersize": 3, "markerfacecolor": ax.get_facecolor()}
        ax.plot(*zip(*repeats, strict=True), "o", zorder=4, label="each seed or draw", **look)


def _set_ticks(ax: "Axes", positions: list[Any], labels: list[str]) -> None:
    ax.set_xticks(positions, labels)
    ax.minorticks_off()


def _ink(ax: "Axes") -> Any:
    """Return the colour of the Axes' text, which suits its background."""
    return ax.xaxis.label.get_color()
