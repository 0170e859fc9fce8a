"""The curve of the metrics against an adapter's scale."""

from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING

import pandas as pd

from alignment_lab.eval.adapter_scales import SCALE
from alignment_lab.eval.pooling import Group, grouped
from alignment_lab.report import frames
from alignment_lab.report.panels import Panel
from alignment_lab.report.plots import MARKERS, literal
from alignment_lab.report.sections import LEADING_METRICS
from alignment_lab.report.wording import metric_title, without_keys
from alignment_lab.runs.model_ref import BASE

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SCALE_CAPTION = (
    "Each metric at each share of the adapter's strength. Scale 0 is the base model, and 1 the adapter as it "
    "was trained. Each line is the 95% interval of one scale alone, and not of a difference between two."
)
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")


def scale_panels(groups: Sequence[Group]) -> list[Panel]:
    """Return a panel for each leading metric, or none if no adapter was scored at several scales."""
    scaled = [group for group in groups if SCALE in group.model.variant]
    adapters = [group for group in scaled if group.model.scheme != BASE]
    series = {}
    for same in grouped(adapters, lambda group: without_keys(group, [SCALE]).label):
        points = [*(group for group in scaled if _is_base_of(group, same[0])), *same]
        if points[1:]:
            series[without_keys(same[0], [SCALE]).label] = points
    return [
        Panel(_plot, _levels(series, metric), metric_title(metric), "adapter scale")
        for metric in (LEADING_METRICS if series else ())
    ]


def _is_base_of(base: Group, adapter: Group) -> bool:
    differs = base.first.fingerprint.only("weights", "precision").diff(adapter.first.fingerprint)
    return base.model.scheme == BASE and base.shots == adapter.shots and not differs


def _levels(series: dict[str, list[Group]], metric: str) -> pd.DataFrame:
    return pd.concat(
        frames.levels(points, metric)
        .assign(series=name, scale=[group.model.variant[SCALE] for group in points])
        .sort_values("scale")
        for name, points in series.items()
    )


def _plot(ax: "Axes", data: pd.DataFrame) -> None:
    looks = zip(cycle(_COLOURS), cycle(MARKERS))
    for (name, points), (colour, marker) in zip(data.groupby("series", sort=False), looks, strict=False):
        ax.plot(points["scale"], points["value"], color=colour, marker=marker, label=literal(str(name)))
        ax.vlines(points["scale"], points["low"], points["high"], color=colour, linewidth=1)
