"""A panel is one plot with its data and its labels. Saved figures and `plot()` are both made of panels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import TYPE_CHECKING

import pandas as pd

from alignment_lab.calibration.methods import METHODS
from alignment_lab.eval.calibrated import NONE
from alignment_lab.eval.compare import Curve, Difference
from alignment_lab.eval.pooling import Group
from alignment_lab.report import frames, plots
from alignment_lab.report.sections import rank, swept_value
from alignment_lab.report.wording import metric_title, without_keys
from alignment_lab.runs.model_ref import BASE

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's palette, then Paul Tol's muted one. Colour-blind readers can tell each set apart.
_SCHEME_COLOURS = {
    "sft-format": "#56B4E9",
    "sft-choice": "#E69F00",
    "sft-mixed": "#009E73",
    "dpo-format": "#0072B2",
    "dpo-choice": "#D55E00",
    "dpo-mixed": "#CC79A7",
}
_FURTHER_COLOURS = ("#AA4499", "#999933", "#44AA99", "#CC6677", "#88CCEE", "#DDCC77", "#882255", "#332288")
_GREY = "#777777"
_PROBABILITIES = ("accuracy", "confidence", "format_prob", "letter_mass")


@dataclass(frozen=True)
class Panel:
    plot: Callable[["Axes", pd.DataFrame], None]
    data: pd.DataFrame
    title: str
    x_label: str = ""
    y_label: str = ""
    rows: Sequence[str] = field(default_factory=list)
    """The names down the left side, if the plot has a row for each model."""
    x_limits: tuple[float, float] | None = None

    def draw(self, ax: "Axes", leftmost: bool = True) -> None:
        """Draw on `ax`. A panel that is not `leftmost` leaves out the labels that its neighbour has."""
        self.plot(ax, self.data)
        ax.set_title(plots.literal(self.title, plots.TITLE_WIDTH))
        ax.set_xlabel(plots.literal(self.x_label))
        ax.set_ylabel(self.y_label if leftmost else "")
        if self.x_limits:
            ax.set_xlim(self.x_limits)
        if self.rows:
            ax.set_ylim(len(self.rows) - 0.5, -0.5)
        if self.rows and leftmost:
            ax.set_yticks(range(len(self.rows)), [plots.literal(name) for name in self.rows])
        elif not leftmost and (self.rows or self.plot is plots.reliability):
            ax.set_yticks([])


class Panels:
    """Makes the panels of one run, in which a scheme, stage or method always has the same colour."""

    def __init__(self, groups: Sequence[Group]) -> None:
        known = {BASE: _GREY, NONE: _GREY, **_SCHEME_COLOURS}
        methods = METHODS if any(group.first.method for group in groups) else ()
        others = dict.fromkeys(kind for kind in (*methods, *map(frames.kind, groups)) if kind not in known)
        self._colours = known | dict(zip(others, cycle(_FURTHER_COLOURS)))

    def changes(self, differences: Sequence[Difference], metric: str) -> Panel:
        data = self._coloured(frames.changes(differences, metric)).assign(row=range(len(differences)))
        return Panel(plots.changes, data, metric_title(metric), "change", rows=data["label"].tolist())

    def levels(self, groups: Sequence[Group], metric: str) -> Panel:
        """Show trained models as bars, and their base as lines across them."""
        shown = [group for group in groups if not group.model.is_base] or groups
        data = self._coloured(frames.levels(groups, metric)).assign(
            label=[group.full_label for group in groups],
            row=[shown.index(group) if group in shown else None for group in groups],
        )
        names = [
            f"{group.label} (step {group.steps})" if group.model.step else group.label for group in shown
        ]
        return _of_rows(plots.bars, data, metric, names)

    def methods(self, methods: Sequence[Group], metric: str) -> Panel:
        """Show calibration methods as bars, with a line for what they aim at."""
        first = methods[0].first
        rows = self._coloured(frames.levels(methods, metric)).assign(row=range(len(methods)))
        teacher = first.calibration.teacher if first.calibration else None
        references = {"accuracy": first.metrics["accuracy"]} if metric == "confidence" else {}
        if teacher and metric == "ece":
            references = {f"ECE of the base, {teacher.shots}-shot": teacher.metrics["ece_normalized"]}
        lines = pd.DataFrame({"label": [*references], "value": [*references.values()]})
        data = pd.concat([rows, lines]) if references else rows
        return _of_rows(plots.bars, data, metric, [*map(_method_name, methods)])

    def stages(self, tasks: Sequence[Sequence[Group]], metric: str, chain: bool = False) -> Panel:
        """Show a row for each family or, as a `chain`, for each stage. Several tasks give their mean."""
        groups = tasks[0]
        data = self._coloured(frames.levels(groups, metric))
        if tasks[1:]:
            means = pd.concat(frames.levels(each, metric) for each in tasks).groupby("label")["value"].mean()
            data = data.assign(value=data["label"].map(means), low=float("nan"), repeats=[[]] * len(data))
        rows, names = pd.factorize(pd.Series([g.model.stage if chain else g.model.family for g in groups]))
        settings = pd.factorize(pd.Series([group.shots for group in groups]))[0]
        data = data.assign(
            row=rows,
            series=[group.shots if chain else f"{group.model.stage}, {group.shots}" for group in groups],
            marker=[plots.MARKERS[setting % len(plots.MARKERS)] for setting in settings],
            dash=[plots.DASHES[setting % len(plots.DASHES)] if chain else "" for setting in settings],
            colour=_FURTHER_COLOURS[0] if chain else data["colour"],
        )
        return _of_rows(plots.dots, data, metric, names.tolist())

    def curves(self, curves: Sequence[Curve], metric: str, against_drift: bool = False) -> Panel:
        data = self._coloured(frames.curves(curves))
        data = data[["label", "kind", "colour", "seed", "step", "drift"]].assign(y=data[metric])
        if against_drift:
            return Panel(plots.paths, data, metric_title(metric), "drift (square-root scale)")
        return Panel(plots.curves, data, metric_title(metric), "step (log scale)")

    def sweep(self, differences: Sequence[Difference], metric: str, key: str) -> Panel:
        """Show changes against a swept key. Values that are not numbers are spaced evenly."""
        swept = [each for each in differences if key in each.group.model.keys]
        swept.sort(key=lambda each: rank(swept_value(each.group, key)))
        values = [swept_value(each.group, key) for each in swept]
        ticks = pd.Series([str(value) for value in values])
        data = self._coloured(frames.changes(swept, metric)).assign(
            series=[without_keys(each.group, [key]).label for each in swept],
            x=values if all(type(value) in (int, float) for value in values) else pd.factorize(ticks)[0],
            tick=ticks,
        )
        return Panel(plots.sweep, data, metric_title(metric), key.rpartition(".")[2], "change")

    def reliability(self, groups: Sequence[Group]) -> Panel:
        data = self._coloured(pd.concat(map(frames.reliability, groups)))
        x_label = "confidence, renormalised" if groups[0].first.method else "confidence"
        title = "reliability" if groups[1:] else _diagram_title(groups[0])
        return Panel(plots.reliability, data, title, x_label, "accuracy")

    def risk_coverage(self, groups: Sequence[Group]) -> Panel:
        data = self._coloured(pd.concat(map(frames.risk_coverage, groups)))
        return Panel(plots.risk_coverage, data, "risk and coverage", "share answered", "error among those")

    def scales(self, methods: Sequence[Group], metric: str) -> Panel:
        """Show each calibration method's metric against the adapter's scale."""
        ordered = sorted(methods, key=lambda group: rank(swept_value(group, "adapter_scale")))
        scales = [swept_value(group, "adapter_scale") for group in ordered]
        data = self._coloured(frames.levels(ordered, metric)).assign(
            series=[group.first.method for group in ordered], x=scales, tick=[f"{x:g}" for x in scales]
        )
        return Panel(plots.sweep, data.dropna(subset="value"), metric_title(metric), "adapter scale")

    def _coloured(self, data: pd.DataFrame) -> pd.DataFrame:
        return data.assign(colour=[self._colours[kind] for kind in data["kind"]])


def _of_rows(
    plot: Callable[["Axes", pd.DataFrame], None], data: pd.DataFrame, metric: str, rows: Sequence[str]
) -> Panel:
    limits = (0, 1.04) if metric in _PROBABILITIES else None
    return Panel(plot, data, metric_title(metric), rows=rows, x_limits=limits)


def _method_name(group: Group) -> str:
    calibration = group.first.calibration
    name = without_keys(group, ["adapter_scale"]).name
    if group.first.method == NONE:
        return f"{name} (before)"
    if calibration and calibration.temperature is not None:
        name += f", T = {calibration.temperature:.2f}"
    return f"{name} (recommended)" if calibration and calibration.recommended else name


def _diagram_title(group: Group) -> str:
    first = group.first
    name = _method_name(group) if first.method else group.label if first.model.step else group.full_label
    name += f", seed {first.model.seed}" if group.seeds[1:] else ""
    name += f", draw {first.prompt.draw}" if group.draws[1:] else ""
    return f"{name}\nECE {first.metrics[frames.shown_key(group, 'ece')]:.3f}"
