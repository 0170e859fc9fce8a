"""What a result adds when its confidences have been calibrated."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import stdev
from typing import Any, Protocol

from alignment_lab.eval.measures import Measurements
from alignment_lab.eval.metrics import reliability_bins
from alignment_lab.eval.paired import Change
from alignment_lab.eval.predictions import Predictions
from alignment_lab.eval.scores import Scores

NONE = "none"
"""The calibration method that only renormalises, against which the others are judged."""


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
class CrossValidation:
    """A method's NLL on the fitting questions, each predicted by a fit that did not see its answer."""

    questions: int
    nll: float
    gain: float
    """The NLL of `none` minus this method's."""
    margin: float | None
    """The half-width of the gain's 95% interval, or None for a single question."""


@dataclass(frozen=True)
class Decisions:
    """Answer sets and a threshold, and how they did on the scored questions. Each field is a key of a row."""

    n_held_out: int
    """How many labelled questions set them."""
    target_coverage: float | None = None
    coverage: float | None = None
    set_size: float | None = None
    labels_for_sets: int | None = None
    """If the labelled questions were too few, how many --labelled must give."""
    max_error: float | None = None
    threshold_level: float | None = None
    threshold: float | None = None
    answered: float | None = None
    error_when_answered: float | None = None
    labels_for_threshold: int | None = None
    """If there is no threshold, about how many --labelled must give. None if more are unlikely to help."""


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
    labelled: str | None = None
    """The name of the labelled questions, or None under the paper's protocol."""
    doubt: str | None = None
    """Why the saved fit should not be trusted, if so."""
    cross_validation: CrossValidation | None = None
    recommended: bool = False
    decisions: Decisions | None = None

    @property
    def temperature(self) -> float | None:
        """The median over subjects, if each has its own."""
        return self.draws[0].temperature

    def spread(self, key: str) -> float | None:
        """The standard deviation of `temperature`, `confidence` or `ece` over the draws."""
        values = [getattr(draw, key) for draw in self.draws]
        return stdev(values) if len(values) > 1 and None not in values else None

    def add_to(self, row: dict[str, Any], scores: Scores) -> dict[str, Any]:
        """Return a result's row with the keys of its calibration. `scores` are the calibrated ones."""
        teacher, change = self.teacher, self.ece_change
        row["intervals"]["ece_change"] = None if change.low is None else [change.low, change.high]
        for name, subject in row["subjects"].items():
            subject["temperature"] = self.subject_temperatures[name]
        return row | {
            "method": self.method,
            "temperature": self.temperature,
            "ece_change": change.value,
            "reliability": reliability_bins(scores.confidence, scores.correct).as_lists(),
            "draws": [asdict(draw) for draw in self.draws],
            "spread": {key: self.spread(key) for key in ("temperature", "confidence", "ece")},
            "cautions": [asdict(warning) for warning in self.warnings],
            "per_subject": self.per_subject,
            "calibrator": self.file,
            "labelled": self.labelled,
            "cross_validation": self.cross_validation and asdict(self.cross_validation),
            "recommended": self.recommended,
            **(asdict(self.decisions) if self.decisions else {}),
            "base": teacher and {"model": teacher.model, "shots": teacher.shots, **teacher.metrics.to_json()},
        }
