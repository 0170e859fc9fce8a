"""`alignment-lab refit`: fit and compare the methods again, from a calibration's stored predictions."""

from alignment_lab.calibration.assessment import StoredCalibration, assess
from alignment_lab.calibration.config import CalibrationConfig
from alignment_lab.config.keywords import OneOrMore, PathLike, config_of
from alignment_lab.report.results import Results, publish
from alignment_lab.runs.run import Run


def refit(run: PathLike, methods: OneOrMore[str] | None = None) -> Results:
    """Write the calibrators and the report of a `calibrate` directory again. No model is loaded."""
    opened = Run(run)
    stored = StoredCalibration.load(opened)
    config = config_of(CalibrationConfig, {"methods": methods or stored.methods}, "refit")
    results = assess(opened, stored, config.chosen_methods(has_base=True))
    with opened.locked():
        return publish(results, opened)
