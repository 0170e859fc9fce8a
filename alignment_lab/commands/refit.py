"""`alignment-lab refit`: fit and compare the methods again, from a calibration's stored predictions."""

from collections.abc import Sequence

from alignment_lab.calibration.assessment import StoredCalibration, assess
from alignment_lab.calibration.config import CalibrationConfig
from alignment_lab.config.keywords import OneOrMore, PathLike, config_of
from alignment_lab.report.results import Results, publish
from alignment_lab.runs.run import Run


def refit(run: PathLike, methods: OneOrMore[str] | None = None) -> Results:
    """Write the calibrators and the report of a `calibrate` directory again. No model is loaded."""
    opened = Run(run)
    with opened.alone():
        stored = StoredCalibration.load(opened)
        config = config_of(CalibrationConfig, {"methods": methods or stored.methods}, "refit")
        return fit_and_publish(opened, stored, config.chosen_methods(has_base=True))


def fit_and_publish(run: Run, stored: StoredCalibration, methods: Sequence[str]) -> Results:
    results = assess(run, stored, methods)
    with run.locked():
        return publish(results, run)
