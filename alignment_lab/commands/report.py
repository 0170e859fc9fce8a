"""`alignment-lab report`: write a run's figures and page again, from what it holds so far."""

from pathlib import Path

from alignment_lab.errors import LabError
from alignment_lab.report.results import Results, publish
from alignment_lab.runs import Run


def write_report(run: str | Path, *, pdf: bool = False) -> Results:
    """Of every contender that the directory holds. No model is loaded. `pdf` adds each figure as PDF."""
    opened = Run(run)
    with opened.exclusively():
        if not (entries := opened.entries()):
            raise LabError(f"Nothing has been scored in {run} yet. Run its command again to finish it.")
        return publish(entries, opened, pdf)
