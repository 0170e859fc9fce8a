"""What a study or an evaluation returns, and the files that show it."""

from dataclasses import dataclass, field
from pathlib import Path

from alignment_lab.eval.summary import Row
from alignment_lab.report.layout import HEADINGS, arrange
from alignment_lab.report.page import html_page
from alignment_lab.report.table import text_table
from alignment_lab.runs import slug
from alignment_lab.storage import replacing, write_json, write_text


@dataclass(frozen=True)
class Results:
    rows: list[Row] = field(repr=False)
    """One for each checkpoint, task and setting, as `--json` prints them."""
    out: Path
    figures: list[Path]
    report: Path

    def table(self) -> str:
        return text_table(arrange(self.rows))


def publish(rows: list[Row], out: Path) -> Results:
    """Write results.json, a figure for each task and report.html."""
    from alignment_lab.report.figure import comparison_figure  # matplotlib is slow to import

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
