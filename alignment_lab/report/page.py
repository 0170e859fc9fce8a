"""report.html: findings, tables and figures in one file that runs no script and needs no network."""

import re
from base64 import b64encode
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from alignment_lab.report import calibration_table, change_tables, table
from alignment_lab.report.cautions import study_cautions
from alignment_lab.report.details import Mistake, subject_tables, surest_mistakes
from alignment_lab.report.differences import Analysis
from alignment_lab.report.figures.charts import Chart
from alignment_lab.report.findings import findings
from alignment_lab.report.layout import Line, grouped, task_key, task_name
from alignment_lab.report.markup import Table
from alignment_lab.runs import Run

# No text of a user's can imitate these marks, as the template escapes every '<' in it.
_QUESTION_TEXT = re.compile(r"<!--questions-->.*?<!--/questions-->", re.DOTALL)


@dataclass(frozen=True)
class _Task:
    title: str
    charts: list[Chart]
    levels: list[Table]
    changes: list[Table]
    subjects: list[Table]
    mistakes: dict[str, list[Mistake]]


def html_page(analysis: Analysis, charts: Sequence[Chart], run: Run) -> str:
    """The charts' SVG files are in the run's figures/ already."""
    recipe, calibrated = run.path / "recipe.yaml", "method" in analysis.rows[0]
    return _template().render(
        models=", ".join(dict.fromkeys(row.get("family") or row["model"] for row in analysis.rows)),
        precisions=", ".join(dict.fromkeys(row["precision"] for row in analysis.rows)),
        findings=findings(analysis),
        cautions=[
            *study_cautions(analysis.blocks),
            *analysis.notes,
            *calibration_table.named_cautions(analysis.rows),
        ],
        overall=[chart for chart in charts if chart.task is None],
        tasks=list(_tasks(analysis, charts)),
        source=lambda chart: _data_url(run.path / "figures" / f"{chart.name}.svg"),
        level_legend=calibration_table.LEGEND if calibrated else table.LEGEND,
        change_legend=change_tables.LEGEND,
        visits=run.about["visits"],
        recipe=recipe.read_text(encoding="utf-8") if recipe.is_file() else "",
    )


def without_questions(page: str) -> str:
    return _QUESTION_TEXT.sub("", page)


def _tasks(analysis: Analysis, charts: Sequence[Chart]) -> Iterator[_Task]:
    """The task that was trained on comes last."""
    for rows in sorted(grouped(analysis.rows, task_key), key=lambda rows: rows[0]["task"] == "word_picking"):
        key = task_key(rows[0])
        differences = [each for each in analysis.differences if task_key(each.line.first) == key]
        levels, mistakes = [], {}
        subjects: list[Table] = []
        for case in calibration_table.cases([row for row in rows if "method" in row]):
            levels.append(calibration_table.method_table(case))
            methods = [(row["method"], Line([row])) for row in case]
            subjects += subject_tables(methods, f", {Line(case).setting}, renormalised")
        for block in (block for block in analysis.blocks if task_key(block.first) == key):
            levels.append(table.level_table(block))
            subjects += subject_tables([(line.label, line) for line in block.lines])
            for same in grouped((d for d in differences if not d.common_step), lambda d: d.line.label):
                nearest = max(same, key=lambda each: each.line.setting == each.baseline.setting)
                if found := surest_mistakes(nearest, analysis.shelf):
                    seed = f" (seed {nearest.line.first['seed']})" if nearest.line.count("seed") > 1 else ""
                    mistakes[f"{nearest.line.label}{seed}, against {nearest.baseline.full_label}"] = found
        yield _Task(
            f"{task_name(rows[0])}, {key[1]}, {key[2]}",
            [chart for chart in charts if chart.task == key],
            levels,
            [section.table() for section in change_tables.sections(differences)],
            subjects,
            mistakes,
        )


def _data_url(path: Path) -> str:
    """As an image, an SVG file can neither run a script nor fetch anything."""
    return "data:image/svg+xml;base64," + b64encode(path.read_bytes()).decode()


@cache
def _template() -> Template:
    loader = PackageLoader("alignment_lab.report", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return environment.get_template("page.html.jinja")
