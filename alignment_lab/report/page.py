"""report.html: the question, the verdict, tables and figures in one file that runs no script."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from alignment_lab.eval.compare import Analysis
from alignment_lab.eval.registry import METRICS
from alignment_lab.report import findings, tables
from alignment_lab.report.cautions import Caution, about, cautions
from alignment_lab.report.charts import Chart
from alignment_lab.report.details import Mistake, mistakes_by_model
from alignment_lab.report.markup import Table
from alignment_lab.report.sections import TaskResults, by_baseline, compared_metrics, in_reading_order
from alignment_lab.report.wording import capitalised, description, metric_title
from alignment_lab.runs import layout
from alignment_lab.runs.run import Run


@dataclass(frozen=True)
class _TaskPart:
    title: str
    verdict: list[str]
    findings: list[str]
    cautions: list[str]
    opening_chart: Chart
    other_charts: list[Chart]
    levels: list[Table]
    changes: list[Table]
    subjects: list[Table]
    mistakes: dict[str, list[Mistake]]


def html_page(analysis: Analysis, charts: Sequence[Chart], run: Run) -> str:
    """Render the page. The charts' SVG files must be in the run's figures/ already."""
    tasks, found, recipe = in_reading_order(analysis), cautions(analysis), run.path / layout.RECIPE
    groups = analysis.groups
    return _template().render(
        question=findings.question(analysis),
        models=", ".join(dict.fromkeys(group.model.model for group in groups)),
        precisions=", ".join(dict.fromkeys(str(group.first.fingerprint["precision"]) for group in groups)),
        cautions=about(None, found),
        descriptions={
            group.first.method or group.model.scheme: text for group in groups if (text := description(group))
        },
        definitions=_definitions(analysis),
        tasks=[_task_part(task, charts, found) for task in tasks],
        overall_charts=[chart for chart in charts if chart.task is None],
        source=lambda chart: _data_url(run.path / layout.FIGURES / f"{chart.name}.svg"),
        level_legends=tables.level_legends(tasks),
        change_legend=tables.CHANGE_LEGEND,
        visits=run.manifest.visits,
        recipe=recipe.read_text(encoding="utf-8") if recipe.is_file() else "",
    )


def _task_part(task: TaskResults, charts: Sequence[Chart], found: Sequence[Caution]) -> _TaskPart:
    own = [chart for chart in charts if chart.task == task.key]
    return _TaskPart(
        task.title,
        findings.verdict(task),
        findings.findings(task),
        about(task.key, found),
        own[0],
        own[1:],
        tables.level_tables(task),
        [tables.change_table(same) for same in by_baseline(task.differences)],
        list(tables.subject_tables(task)),
        mistakes_by_model(task),
    )


def _definitions(analysis: Analysis) -> dict[str, str]:
    """Define each metric that the page shows."""
    shown = {"overconfidence", "nll", *tables.LEVEL_METRICS}
    shown.update(metric for each in analysis.differences for metric in compared_metrics([each]))
    return {capitalised(metric_title(key)): METRICS[key].definition for key in METRICS if key in shown}


def _data_url(path: Path) -> str:
    """As an image, an SVG file can neither run a script nor fetch anything."""
    return "data:image/svg+xml;base64," + b64encode(path.read_bytes()).decode()


@cache
def _template() -> Template:
    loader = PackageLoader("alignment_lab.report", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return environment.get_template("page.html.jinja")
