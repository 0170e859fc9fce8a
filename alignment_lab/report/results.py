"""What a study or an evaluation returns, and the files that show it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from alignment_lab.eval.summary import Row
from alignment_lab.report.calibration_table import calibration_text
from alignment_lab.report.layout import HEADINGS, arrange
from alignment_lab.report.page import html_page
from alignment_lab.report.table import text_table
from alignment_lab.runs import Entry, Run, slug
from alignment_lab.storage import replacing, write_json, write_text


@dataclass(frozen=True)
class Results:
    rows: list[Row] = field(repr=False)
    """One for each checkpoint, task and setting, as `--json` prints them."""
    out: Path
    figures: list[Path]
    report: Path

    def table(self) -> str:
        return calibration_text(self.rows) if "method" in self.rows[0] else text_table(arrange(self.rows))


def publish(entries: Sequence[Entry], run: Run) -> Results:
    """Write results.json, a figure for each task and report.html."""
    from alignment_lab.report.figure import comparison_figure  # matplotlib is slow to import

    rows, out = [row for entry in entries for row in entry.rows], run.path
    if run.about["kind"] == "calibrate":
        write_json(out / "results.json", rows)
        return Results(rows, out, [], out / "report.html")
    blocks = arrange(rows)
    for line in (line for block in blocks for line in block.lines if line.repeats):
        for row in line.rows:
            row["spread"] = {metric: line.spread(metric) for metric in HEADINGS}
    write_json(out / "results.json", rows)
    figures = []
    for block in blocks:
        name = "-".join(block.first[key] for key in ("task", "format", "style"))
        figures.append(out / "figures" / f"{slug(name)}.png")
        with replacing(figures[-1]) as draft:
            comparison_figure(block).savefig(draft)
    write_text(out / "report.html", html_page(blocks, figures))
    return Results(rows, out, figures, out / "report.html")
