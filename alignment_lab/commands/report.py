"""`alignment-lab report`: write a run's figures and page again, from what it holds so far."""

from collections.abc import Sequence
from pathlib import Path

from alignment_lab.calibration.stored import read_results
from alignment_lab.errors import LabError
from alignment_lab.eval.results import Result
from alignment_lab.report.audit_results import publish_audit
from alignment_lab.report.results import Results, publish
from alignment_lab.runs.run import Run


def write_report(run: str | Path, *, pdf: bool = False) -> Results:
    """Write the report again from all the results in a run directory. `pdf` adds each figure as PDF."""
    opened = Run(run)
    with opened.locked():
        if not (results := read_results(opened)):
            raise LabError(f"Nothing has been scored in {run} yet. Run its command again to finish it.")
        return publish_again(results, opened, pdf=pdf)


def publish_again(results: Sequence[Result], run: Run, *, pdf: bool = False) -> Results:
    """Show stored results as the command that made them does. The caller holds the run's lock."""
    return publish_audit(results, run, pdf=pdf) if run.kind == "audit" else publish(results, run, pdf=pdf)
