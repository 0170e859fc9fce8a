"""Result rows as points on wandb's step axis."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from alignment_lab.config.prompt import PromptConfig
from alignment_lab.data_gen.schemes import BASE
from alignment_lab.eval.summary import Row
from alignment_lab.report.curves import seed_curves
from alignment_lab.report.differences import Analysis
from alignment_lab.report.gathering import located
from alignment_lab.report.layout import Line, contender_of
from alignment_lab.runs import Run
from alignment_lab.tracking.mirror import Point

_LABELS = ("step", "seed", "shots", "draw")


def keyed(series: str, step: int, figures: Mapping[str, Any]) -> tuple[str, Point]:
    numbers = {
        f"{series}/{name}": value
        for name, value in figures.items()
        if isinstance(value, int | float) and not isinstance(value, bool) and name not in _LABELS
    }
    return f"{series} {step}", {"step": step, **numbers}


def row_points(rows: Sequence[Row], run: Run) -> Iterator[tuple[str, Point]]:
    """For one contender's rows: its curves, its final figures, and their changes from its baselines."""
    own = contender_of(rows[0])
    analysis = Analysis([] if "method" in rows[0] else located(_with_baselines(rows, run), run))
    for lineage in analysis.lineages:
        (curve,) = seed_curves(lineage, lineage.rows, analysis.shelf)
        for step, figures in curve.items():
            yield keyed(_series("checkpoints", lineage.base.first), step, figures | {"n": len(lineage.ids)})
    for row in rows:
        if row["final"]:
            yield keyed(_series("final", row), row["step"] or 0, row)
    for each in analysis.differences:
        if contender_of(each.line.first) == own:
            series = f"{_series('change', each.line.first)}/from-{_setting(each.baseline)}"
            changes = {metric: change.value for metric, change in each.changes.items()}
            yield keyed(series, each.line.first["step"] or 0, changes)


def _with_baselines(rows: Sequence[Row], run: Run) -> list[Row]:
    """Those of the base models come first, or those of the family's first stage."""
    own, entries = contender_of(rows[0]), run.entries()
    if own.family:
        sources = [entry for entry in entries if entry.contender.family == own.family][:1]
    else:
        sources = [entry for entry in entries if entry.contender.scheme == BASE != own.scheme]
    return [*(row for entry in sources if entry.contender != own for row in entry.rows), *rows]


def _series(kind: str, row: Row) -> str:
    task = row["task"] + ("-partial" if row["partial"] else "")
    return "/".join([kind, task, str(PromptConfig.of(row)), *([row["method"]] if "method" in row else [])])


def _setting(line: Line) -> str:
    return line.setting.replace("-", "").replace(" ", "-")
