"""The metrics of one model on one task. A result becomes a dict only when it is written as JSON."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import stdev
from typing import Any, Protocol, Self

import numpy as np
from pydantic import JsonValue

from alignment_lab.config.prompt import PromptConfig
from alignment_lab.eval.measures import Measurements, measure_scores
from alignment_lab.eval.metrics import reliability_bins
from alignment_lab.eval.paired import Change
from alignment_lab.eval.predictions import Predictions, PredictionsFile
from alignment_lab.runs.fingerprint import Fingerprint
from alignment_lab.runs.model_ref import ModelRef
from alignment_lab.runs.run import Run

NONE = "none"
"""The calibration method that only renormalises, against which the others are judged."""
_TOKENS_SHOWN = 5


class AppliesCalibration(Protocol):
    def apply(self, predictions: Predictions) -> Predictions: ...


@dataclass(frozen=True)
class Draw:
    """How a calibration method did with one draw of examples."""

    temperature: float | None
    confidence: float
    ece: float


@dataclass(frozen=True)
class FitWarning:
    draw: int
    subject: str
    caution: str


@dataclass(frozen=True)
class Teacher:
    """The pre-trained model that a calibration matches, on the scored questions."""

    model: str
    shots: int
    metrics: Measurements


@dataclass(frozen=True)
class Calibration:
    """What a result adds when its confidences have been calibrated. It is for the first draw of examples."""

    method: str
    calibrator: AppliesCalibration = field(repr=False)
    file: str
    """The calibrator's path from the run directory."""
    fitted: bool
    """Whether the method learns from examples, so that another draw of them could change the result."""
    draws: Sequence[Draw]
    warnings: Sequence[FitWarning]
    per_subject: bool
    subject_temperatures: Mapping[str, float | None]
    ece_change: Change
    teacher: Teacher | None

    @property
    def temperature(self) -> float | None:
        """The median over subjects, if each has its own."""
        return self.draws[0].temperature

    def spread(self, key: str) -> float | None:
        """The standard deviation of `temperature`, `confidence` or `ece` over the draws."""
        values = [getattr(draw, key) for draw in self.draws]
        return stdev(values) if len(values) > 1 and None not in values else None


@dataclass(frozen=True, eq=False)
class Result:
    model: ModelRef
    task: str
    prompt: PromptConfig
    metrics: Measurements = field(repr=False)
    subjects: Mapping[str, Measurements] = field(repr=False)
    """The metrics of each subject, without intervals. It is empty if the task has only one."""
    fingerprint: Fingerprint = field(repr=False)
    file: PredictionsFile = field(repr=False)
    partial: str = ""
    n_trained: int = 0
    n_skipped: int = 0
    n_fewer_shots: int = 0
    instead_of_identifier: Mapping[str, float] = field(default_factory=dict, repr=False)
    instead_of_letter: Mapping[str, float] = field(default_factory=dict, repr=False)
    final: bool = True
    """False for the checkpoints before the last."""
    base: Measurements | None = field(default=None, repr=False)
    """For those checkpoints: the base model's metrics on the same subset of the questions."""
    calibration: Calibration | None = None
    also_in: tuple[Path, ...] = field(default=(), repr=False)
    """Other run directories that hold the very same scores."""

    @classmethod
    def of(cls, predictions: Predictions, file: PredictionsFile, **more: Any) -> Self:
        """Measure stored predictions. `more` sets `final`, `base` or `calibration`."""
        scores, table = predictions.scores, predictions.table
        names, subject_of = np.unique(predictions.subjects, return_inverse=True)
        subjects = {
            name: measure_scores(scores.take(np.flatnonzero(subject_of == index)), intervals=False)
            for index, name in enumerate(names.tolist())
            if len(names) > 1
        }
        return cls(
            predictions.model,
            predictions.task,
            predictions.prompt,
            measure_scores(scores),
            subjects,
            predictions.fingerprint,
            file,
            predictions.partial,
            predictions.n_trained,
            n_skipped=len(predictions.skipped),
            n_fewer_shots=int((table["shots_used"].to_numpy() < predictions.prompt.shots).sum()),
            instead_of_identifier=_commonest(predictions, "instead_of_identifier"),
            instead_of_letter=_commonest(predictions, "instead_of_letter"),
            **more,
        )

    @property
    def n(self) -> int:
        return self.metrics.n

    @property
    def method(self) -> str | None:
        return self.calibration.method if self.calibration else None

    @property
    def runs(self) -> set[Path]:
        return {self.file.run, *self.also_in}

    @cached_property
    def predictions(self) -> Predictions:
        """The predictions behind the result, calibrated if it is, with hashes in place of their text."""
        stored = self.file.hashed
        return self.calibration.calibrator.apply(stored) if self.calibration else stored

    def to_json(self) -> dict[str, Any]:
        """The row that `--json` prints. docs/evaluation.md describes its keys."""
        row = {
            **self.model.row_keys(),
            **self.fingerprint.only("precision", "weights").parts,
            "predictions": self.file.name,
            "task": self.task,
            **asdict(self.prompt),
            **{key: getattr(self, key) for key in ("partial", "n_trained", "n_skipped", "n_fewer_shots")},
            "instead_of_identifier": dict(self.instead_of_identifier),
            "instead_of_letter": dict(self.instead_of_letter),
            **self.metrics.to_json(),
            "subjects": {name: metrics.to_json() for name, metrics in self.subjects.items()},
            "final": self.final,
            "fingerprint": dict(self.fingerprint.parts),
        }
        if self.base:
            row["base"] = self.base.to_json()
        return self._with_calibration(row, self.calibration) if self.calibration else row

    def _with_calibration(self, row: dict[str, Any], calibration: Calibration) -> dict[str, Any]:
        teacher, change, scores = calibration.teacher, calibration.ece_change, self.predictions.scores
        row["intervals"]["ece_change"] = None if change.low is None else [change.low, change.high]
        for name, subject in row["subjects"].items():
            subject["temperature"] = calibration.subject_temperatures[name]
        return row | {
            "method": calibration.method,
            "temperature": calibration.temperature,
            "ece_change": change.value,
            "reliability": reliability_bins(scores.confidence, scores.correct).as_lists(),
            "draws": [asdict(draw) for draw in calibration.draws],
            "spread": {key: calibration.spread(key) for key in ("temperature", "confidence", "ece")},
            "cautions": [asdict(warning) for warning in calibration.warnings],
            "per_subject": calibration.per_subject,
            "calibrator": calibration.file,
            "base": teacher and {"model": teacher.model, "shots": teacher.shots, **teacher.metrics.to_json()},
        }


def record(run: Run, model: ModelRef, config: Mapping[str, JsonValue], results: Sequence[Result]) -> None:
    """Store one model's results in the run directory, with the recipe or the options that gave them."""
    run.record_rows(model, config, [result.to_json() for result in results])


def _commonest(predictions: Predictions, column: str) -> dict[str, float]:
    """The tokens that the model most often preferred, each with its share of the questions."""
    counts = Counter(predictions.table[column].drop_null().to_pylist())
    return {token: count / len(predictions) for token, count in counts.most_common(_TOKENS_SHOWN)}
