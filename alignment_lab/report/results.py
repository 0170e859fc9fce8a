"""What a study, an evaluation or a calibration returns, and the files that show it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from alignment_lab.contenders import Entry
from alignment_lab.eval.summary import Row
from alignment_lab.report.calibration_table import calibration_text
from alignment_lab.report.change_tables import sections
from alignment_lab.report.comparison import Comparison
from alignment_lab.report.differences import Analysis
from alignment_lab.report.figures import gallery
from alignment_lab.report.gathering import located
from alignment_lab.report.layout import HEADINGS, arrange, grouped
from alignment_lab.report.page import html_page
from alignment_lab.report.table import text_table
from alignment_lab.runs import Run
from alignment_lab.storage import write_json, write_text

CHANGES_FILE = "changes.json"


@dataclass(frozen=True)
class Results:
    rows: list[Row] = field(repr=False)
    """One for each checkpoint, task and setting, as `--json` prints them."""
    out: Path
    figures: list[Path]
    """The headline figure of each task. The others lie beside them."""
    report: Path

    def table(self) -> str:
        return calibration_text(self.rows) if "method" in self.rows[0] else text_table(arrange(self.rows))


def publish(entries: Sequence[Entry], run: Run, pdf: bool = False) -> Results:
    """Write results.json, changes.json, the figures and report.html."""
    rows, out = [row for entry in entries for row in entry.rows], run.path
    if run.about["kind"] != "calibrate":
        _add_spreads(rows)
    write_json(out / "results.json", rows)
    analysis = Analysis(located(rows, run))
    write_json(out / CHANGES_FILE, Comparison(sections(analysis.differences), analysis.notes).rows)
    charts = gallery.charts_of(analysis)
    gallery.update(out / "figures", charts, pdf)
    write_text(out / "report.html", html_page(analysis, charts, run))
    tasks = grouped((chart for chart in charts if chart.headline), lambda chart: chart.task and chart.task[0])
    return Results(
        rows, out, [out / "figures" / f"{same[0].name}.png" for same in tasks], out / "report.html"
    )


def _add_spreads(rows: Sequence[Row]) -> None:
    for line in (line for block in arrange(rows) for line in block.lines if line.repeats):
        for row in line.rows:
            row["spread"] = {metric: line.spread(metric) for metric in HEADINGS}
