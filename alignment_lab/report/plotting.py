"""`plot()` of results and comparisons: one panel, on the user's Axes and in the user's style."""

from typing import TYPE_CHECKING, Literal, get_args

from alignment_lab.errors import LabError, suggestion
from alignment_lab.eval.compare import Analysis
from alignment_lab.report.panels import Panel, Panels
from alignment_lab.report.sections import TaskResults, in_reading_order, swept_keys

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Kind = Literal["changes", "levels", "curves", "sweep", "reliability", "risk-coverage"]


def plot(
    analysis: Analysis, metric: str, kind: Kind | None, task: str | None, ax: "Axes | None", by: str | None
) -> "Axes":
    chosen = _chosen_task(analysis, task)
    kind = kind or ("sweep" if by else "changes" if chosen.main_differences else "levels")
    if kind not in get_args(Kind):
        raise LabError(f"'{kind}' is not a kind of plot. {suggestion(kind, get_args(Kind))}")
    panel = _panel(Panels(analysis.groups), chosen, kind, metric, by)
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(layout="constrained")
    panel.draw(ax)
    if ax.get_legend_handles_labels()[1]:
        ax.legend()
    return ax


def _chosen_task(analysis: Analysis, wanted: str | None) -> TaskResults:
    """Find a task by its name or, if it was scored in several ways, as in `mmlu-bare-plain`."""
    tasks = in_reading_order(analysis)
    for task in tasks:
        if wanted in (None, task.key[0], "-".join(task.key)):
            return task
    names = dict.fromkeys(name for task in tasks for name in (task.key[0], "-".join(task.key)))
    raise LabError(f"These results have no task '{wanted}'. {suggestion(str(wanted), list(names))}")


def _panel(panels: Panels, task: TaskResults, kind: Kind, metric: str, by: str | None) -> Panel:
    groups, differences = task.models or task.calibrations[0], task.main_differences
    if kind == "reliability":
        return panels.reliability(groups)
    if kind == "risk-coverage":
        return panels.risk_coverage(groups)
    if kind == "levels":
        _require(
            metric,
            [key for g in groups for key, value in g.first.metrics.values.items() if value is not None],
        )
        return panels.levels(groups, metric) if task.models else panels.methods(groups, metric)
    if kind == "curves":
        if not task.curves:
            raise LabError(f"{task.key[0]} has no checkpoints beside their base model. Use kind='levels'.")
        _require(metric, [key for key, value in task.curves[0].points[0].items() if value is not None])
        return panels.curves(task.curves, metric)
    if not differences:
        raise LabError(f"No model of {task.key[0]} has a baseline to be compared with. Use kind='levels'.")
    _require(metric, [key for each in differences for key in each.changes])
    if kind == "changes":
        return panels.changes(differences, metric)
    keys = swept_keys([each.group for each in differences])
    if by not in keys and len(keys) != 1:
        remedy = f"Choose one of {', '.join(keys)} with compare(by=...)." if keys else "Use kind='changes'."
        raise LabError(
            f"A sweep is plotted against one key, and these models differ in {len(keys)}. {remedy}"
        )
    return panels.sweep(differences, metric, by if by and by in keys else keys[0])


def _require(metric: str, available: list[str]) -> None:
    if metric not in available:
        known = list(dict.fromkeys(available))
        raise LabError(f"This plot has no metric '{metric}'. {suggestion(metric, known)}")
