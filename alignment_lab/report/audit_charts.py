"""An audit's figures: the changes over training beside the Trainer's loss, and what each part carries."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

import pandas as pd

from alignment_lab.audits.record import AuditRecord
from alignment_lab.audits.shifts import History, Removal, Shift
from alignment_lab.report import plots
from alignment_lab.report.audit_tables import title
from alignment_lab.report.audit_verdict import shown_metrics
from alignment_lab.report.charts import Chart
from alignment_lab.report.panels import Panel
from alignment_lab.report.wording import metric_title, questions
from alignment_lab.runs.model_ref import distinct_slug

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_MARKERS = 25
_BLUE, _ORANGE, _GREEN, _GREY = "#0072B2", "#D55E00", "#009E73", "#777777"


def audit_charts(history: History, record: AuditRecord) -> Iterator[Chart]:
    result = history.final.result
    task = distinct_slug(result.task)
    name, heading = f"{task}-{result.prompt}", f"{result.model.name} on {title(history)}"
    curve = history.curve
    panels = [_change_panel(curve, metric) for metric in shown_metrics(history)]
    panels += [_drift_panel(curve), _temperature_panel(curve), *_loss_panel(record)]
    yield Chart(
        f"{name}-audit",
        f"{heading}\nChange from the starting model, with every step on the same {questions([curve[0].n])}",
        "Each band is a 95% interval of the paired change. The table has each step on all of its questions.",
        panels,
    )
    if removals := [each for each in history.removals if each.share]:
        yield Chart(
            f"{name}-parts",
            f"{heading}\nThe start's weights put back part by part, on {questions([removals[0].whole.n])}",
            "Each bar is one part put back by itself, with a 95% interval. The parts act on one another, so "
            "the shares need not add up. A negative share means that the drift grew.",
            [_part_panel(removals)],
        )


def over_steps(ax: "Axes", data: pd.DataFrame) -> None:
    """Draw each series over the steps. The data may have intervals, and a `reference` line."""
    if "reference" in data:
        ax.axhline(data["reference"].iloc[0], color=_GREY, linestyle=":", linewidth=1)
    for name, points in data.groupby("series", sort=False):
        colour, marker = points["colour"].iloc[0], "o" if len(points) <= _MOST_MARKERS else ""
        ax.plot(
            points["step"], points["value"], color=colour, marker=marker, markersize=3, label=name or None
        )
        if "low" in points:
            ax.fill_between(
                points["step"], points["low"], points["high"], color=colour, alpha=0.2, linewidth=0
            )
    last = data["step"].max()
    ax.set_xlim(-0.04 * last, 1.04 * last)
    ax.locator_params(axis="x", integer=True)
    low, high = ax.get_ylim()
    if high - low < 0.02:  # Or rounding error would fill the panel.
        ax.set_ylim(low - 0.01, high + 0.01)


def _change_panel(curve: Sequence[Shift], metric: str) -> Panel:
    data = pd.DataFrame(asdict(each.changes[metric]) for each in curve)[["value", "low", "high"]]
    data = data.astype(float).assign(step=_steps(curve), series="", colour=_BLUE, reference=0.0)
    return Panel(over_steps, data, f"change in {metric_title(metric)}", _axis(curve))


def _drift_panel(curve: Sequence[Shift]) -> Panel:
    whole = {"value": [each.drift for each in curve], "series": "", "colour": _BLUE}
    left = {
        "value": [each.drift_after_temperature for each in curve],
        "series": "drift after T",
        "colour": _GREEN,
    }
    data = pd.concat(pd.DataFrame(each).assign(step=_steps(curve), reference=0.0) for each in (whole, left))
    return Panel(over_steps, data, "drift (nats)", _axis(curve))


def _temperature_panel(curve: Sequence[Shift]) -> Panel:
    data = pd.DataFrame({"step": _steps(curve), "value": [each.fit.temperature for each in curve]})
    data = data.assign(series="", colour=_BLUE, reference=1.0)
    return Panel(over_steps, data, "temperature T", _axis(curve))


def _loss_panel(record: AuditRecord) -> Iterator[Panel]:
    logged = [("training loss", _GREY, record.loss), ("evaluation loss", _ORANGE, record.eval_loss)]
    rows = [
        {"step": step, "value": value, "series": name, "colour": colour}
        for name, colour, losses in logged
        for step, value in losses.items()
    ]
    if rows:
        yield Panel(over_steps, pd.DataFrame(rows), "the Trainer's loss", "step")


def _part_panel(removals: Sequence[Removal]) -> Panel:
    parts = [each.reverted.result.model.reverted for each in removals]
    data = pd.DataFrame(asdict(each.share) for each in removals if each.share)[["value", "low", "high"]]
    data = data.astype(float).assign(
        row=range(len(parts)),
        colour=[_BLUE if part and part.modules == "all" else _ORANGE for part in parts],
        repeats=[[]] * len(parts),
    )
    return Panel(plots.bars, data, "share of drift removed", rows=[str(part) for part in parts])


def _steps(curve: Sequence[Shift]) -> list[int]:
    return [1 if each.step is None else each.step for each in curve]


def _axis(curve: Sequence[Shift]) -> str:
    return "start (0) and tuned (1)" if curve[-1].step is None else "step"
