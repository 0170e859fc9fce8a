"""`alignment-lab report`: write a run's figures and page again, from what it holds so far."""

from pathlib import Path

from alignment_lab.calibration.stored import read_results
from alignment_lab.errors import LabError
from alignment_lab.report.results import Results, publish
from alignment_lab.runs.run import Run


def write_report(run: str | Path, *, pdf: bool = False) -> Results:
    """Write the report again from all the results in a run directory. `pdf` adds each figure as PDF."""
    opened = Run(run)
    with opened.locked():
        if not (results := read_results(opened)):
            raise LabError(f"Nothing has been scored in {run} yet. Run its command again to finish it.")
        return publish(results, opened, pdf=pdf)
