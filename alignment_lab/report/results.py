"""What a study, an evaluation or a calibration returns, and the files that show it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from alignment_lab.eval.compare import Analysis, analyse
from alignment_lab.eval.pooling import grouped
from alignment_lab.eval.results import Result
from alignment_lab.report import frames, gallery, markup, plotting, tables
from alignment_lab.report.cautions import about, cautions, sentences
from alignment_lab.report.charts import charts_of
from alignment_lab.report.comparison import Comparison
from alignment_lab.report.page import html_page
from alignment_lab.report.sections import by_task
from alignment_lab.runs import layout
from alignment_lab.runs.run import Run
from alignment_lab.storage import write_json, write_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Results:
    """The metrics of every model that a command scored, and where its files lie."""

    analysis: Analysis = field(repr=False)
    out: Path
    """The run directory."""
    figures: list[Path]
    """The overview of each task, as PNG. The other figures lie beside them."""
    report: Path
    """report.html."""

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """A row for each checkpoint, task and prompt, as `--json` prints them."""
        return _rows(self.analysis)

    @property
    def cautions(self) -> list[str]:
        """What a reader must know before believing the numbers."""
        return sentences(cautions(self.analysis))

    def table(self) -> str:
        """Return the text that the command prints: a table for each task, with its cautions."""
        tasks, found, parts = by_task(self.analysis), cautions(self.analysis), []
        for task in tasks:
            shown = markup.paragraphs(table.text() for table in tables.level_tables(task))
            parts.append(f"{shown}\n{markup.warned(about(task.key, found))}".rstrip())
        legends = map(markup.wrapped, tables.level_legends(tasks))
        return markup.paragraphs([*parts, *legends, markup.warned(about(None, found))])

    def to_pandas(self) -> pd.DataFrame:
        """Return `rows` as a flat DataFrame, with intervals in columns such as `ece_low` and `ece_high`."""
        with_checks = zip(self.rows, self.analysis.results, strict=True)
        return frames.flat(row | result.checks.values for row, result in with_checks)

    def plot(
        self,
        metric: str = "overconfidence",
        *,
        kind: plotting.Kind | None = None,
        task: str | None = None,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Draw one metric on `ax`, or on a new figure, in the current matplotlib style.

        `kind` is "changes" from the baseline, "levels", "curves" over training steps, "sweep", "reliability"
        or "risk-coverage". The default is "changes", or "levels" if there is nothing to compare.
        `task` is by default the one that the report opens with.
        """
        return plotting.plot(self.analysis, metric, kind, task, ax, by=None)

    def _repr_html_(self) -> str:
        tasks = by_task(self.analysis)
        shown = [table for task in tasks for table in tables.level_tables(task)]
        return markup.for_notebook(shown, [*tables.level_legends(tasks), *self.cautions])


def publish(results: Sequence[Result], run: Run, *, pdf: bool = False) -> Results:
    """Write results.json, changes.json, the figures and report.html. The caller holds the run's lock."""
    analysis, report = analyse(results), run.path / layout.REPORT
    write_json(run.path / layout.RESULTS, _rows(analysis))
    write_json(run.path / layout.CHANGES, Comparison(analysis).rows)
    charts = gallery.update(run, charts_of(analysis), pdf)
    write_text(report, html_page(analysis, charts, run))
    overviews = grouped((each for each in charts if each.kind == "levels"), lambda c: c.task and c.task[0])
    figures = [run.path / layout.FIGURES / f"{same[0].name}.png" for same in overviews]
    return Results(analysis, run.path, figures, report)


def _rows(analysis: Analysis) -> list[dict[str, Any]]:
    """A result that has further seeds or draws also gets their standard deviations, as `spread`."""
    spreads = {
        result: {"spread": {metric: group.spread(metric) for metric in tables.LEVEL_METRICS}}
        for group in analysis.groups
        for result in group.results
        if group.results[1:] and not result.calibration
    }
    return [result.to_json() | spreads.get(result, {}) for result in analysis.results]
