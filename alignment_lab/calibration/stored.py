"""Reading the results of a run directory back, each calibrated one with its calibrator."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import cache, cached_property, partial
from typing import Any

from alignment_lab.calibration.calibrator import Calibrator
from alignment_lab.calibration.selection import with_recommendations
from alignment_lab.config.prompt import PromptConfig
from alignment_lab.errors import LabError
from alignment_lab.eval.calibrated import (
    NONE,
    Calibration,
    CrossValidation,
    Decisions,
    Draw,
    FitWarning,
    Teacher,
)
from alignment_lab.eval.checks import CheckResults
from alignment_lab.eval.estimators import MeanOfPair, WithoutInterval
from alignment_lab.eval.measures import Interval, Measurements, measure_scores
from alignment_lab.eval.paired import Change, Pair, paired_changes
from alignment_lab.eval.predictions import PredictionsFile
from alignment_lab.eval.registry import METRICS
from alignment_lab.eval.results import Result
from alignment_lab.eval.unlisted import Unlisted
from alignment_lab.runs.fingerprint import Fingerprint
from alignment_lab.runs.model_ref import ModelRef
from alignment_lab.runs.run import Run, StoredRows
from alignment_lab.storage import damaged_if_failing

Row = Mapping[str, Any]
_ALWAYS_DEFINED = ("accuracy", "confidence", "ece", "ece_floor_95", "letter_mass", "chance")
_WITH_INTERVALS = [
    key for key, metric in METRICS.items() if not isinstance(metric.estimator, WithoutInterval | MeanOfPair)
]


def read_results(run: Run, only: Sequence[StoredRows] | None = None) -> list[Result]:
    """Every result that the directory holds so far, or those in `only`, in the order of scoring."""
    open_file, results = cache(partial(PredictionsFile, run.path)), []
    for stored in run.stored_rows() if only is None else only:
        with damaged_if_failing(stored.path):
            results += [_result(row, stored.model, open_file) for row in stored.rows]
    # A later command may have added methods, which the stored recommendation did not know of.
    return with_recommendations(results)


def _result(row: Row, model: ModelRef, open_file: Callable[[str], PredictionsFile]) -> Result:
    for key in _ALWAYS_DEFINED:
        if row["accuracy"] is not None or not METRICS[key].needs_answers:  # An audit may have no answers.
            float(row[key])
    file = open_file(str(row["predictions"]))
    result = Result(
        replace(model, step=row["step"], variant=row["variant"] if "method" in row else model.variant),
        row["task"],
        PromptConfig.of(row),
        Measurements.from_json(row),
        {name: Measurements.from_json(metrics) for name, metrics in row["subjects"].items()},
        Fingerprint(dict(row["fingerprint"])),
        file,
        row["partial"],
        int(row["n_trained"]),
        int(row["n_skipped"]),
        int(row["n_fewer_shots"]),
        unlisted=Unlisted.from_row(row),
        instead_of_identifier=dict(row["instead_of_identifier"]),
        instead_of_letter=dict(row["instead_of_letter"]),
        final=row["final"],
        base=None if row["final"] else Measurements.from_json(row["base"]),
        calibration=_calibration(row, file) if "method" in row else None,
        checks=CheckResults.from_row(row),
    )
    return result if "intervals" in row else _with_intervals(result)


def _calibration(row: Row, file: PredictionsFile) -> Calibration:
    base, ends = row["base"], row.get("intervals", {}).get("ece_change") or ()
    if not (path := file.run / row["calibrator"]).is_file():
        raise LabError(f"{path} is missing. Copy it back, or run `alignment-lab refit` on {file.run}.")
    calibrator, validation = Calibrator.load(path), row.get("cross_validation")
    decisions = {field.name: row[field.name] for field in fields(Decisions) if field.name in row}
    return Calibration(
        row["method"],
        calibrator,
        row["calibrator"],
        calibrator.fitted_on.draw is not None,
        [Draw(**draw) for draw in row["draws"]],
        [FitWarning(**warning) for warning in row["cautions"]],
        row["per_subject"],
        {name: subject["temperature"] for name, subject in row["subjects"].items()},
        Change(row["ece_change"], *ends),
        base and Teacher(base["model"], base["shots"], Measurements.from_json(base)),
        labelled=row.get("labelled"),
        doubt=calibrator.doubt,
        cross_validation=CrossValidation(**validation) if validation else None,
        decisions=Decisions(**decisions) if decisions else None,
    )


class _LazyIntervals(Mapping[str, Interval | None]):
    """A model's intervals, computed when they are first read. `compare` never reads them."""

    def __init__(self, file: PredictionsFile) -> None:
        self._file = file

    @cached_property
    def _intervals(self) -> Mapping[str, Interval | None]:
        return measure_scores(self._file.hashed.scores, only=_WITH_INTERVALS).intervals

    def __getitem__(self, key: str) -> Interval | None:
        return self._intervals[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._intervals)

    def __len__(self) -> int:
        return len(self._intervals)


def _with_intervals(result: Result) -> Result:
    """Measure a result of format 1 again, as its stored intervals are not used."""
    calibration = result.calibration
    if not calibration:
        return replace(result, metrics=replace(result.metrics, intervals=_LazyIntervals(result.file)))
    own, scores = result.file.hashed.scores, result.predictions.scores
    change = paired_changes([Pair(own.normalized(), scores)])["ece"]
    metrics = measure_scores(own if calibration.method == NONE else scores)
    return replace(result, metrics=metrics, calibration=replace(calibration, ece_change=change))
