"""`alignment-lab refit`: fit and compare the methods again from a calibration's stored predictions."""

from collections.abc import Sequence
from pathlib import Path

from alignment_lab.calibration.assessment import StoredCase, assess
from alignment_lab.calibration.cases import CalibrateOptions
from alignment_lab.config.prompt import PromptConfig
from alignment_lab.config.schema import validate
from alignment_lab.contenders import Contender, Entry, slug
from alignment_lab.errors import LabError
from alignment_lab.report.results import Results, publish
from alignment_lab.runs import Run
from alignment_lab.storage import read_json

CASES_FILE = "calibration.json"


def refit(run: str | Path, methods: str | Sequence[str] | None = None) -> Results:
    """Rewrite the calibrators and the report of a `calibrate` directory. No model or tokenizer is loaded."""
    opened = Run(run)
    if not (opened.path / CASES_FILE).is_file():
        raise LabError(f"{run} holds no finished calibration. Give the --out of one, or run calibrate again.")
    stored = read_json(opened.path / CASES_FILE)
    options = validate(
        CalibrateOptions, stored["options"] | {"methods": methods or stored["methods"]}, "refit"
    )
    rows = []
    for case in stored["cases"]:
        for assessed in assess(StoredCase(**case), options.chosen_methods(), opened.path):
            row = assessed.row
            name = f"calibrators/{slug(row['task'])}-{PromptConfig.of(row)}-{row['method']}.json"
            assessed.calibrator.save(opened.path / name)
            rows.append(row | {"calibrator": name})
    entry = Entry(Contender("calibrated"), stored["options"], rows)
    opened.record_entry(entry)
    return publish([entry], opened)
