"""A fitted calibrator as a small JSON file, which says how it was fitted and what it is meant for."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import NonNegativeFloat

from alignment_lab import bundled
from alignment_lab.calibration.decisions import AnswerSets, Threshold
from alignment_lab.calibration.methods import Fit, option_logprobs
from alignment_lab.config.prompt import Format, Style
from alignment_lab.config.schema import Config, read_mapping, validate
from alignment_lab.config.wording import ENGLISH, Wording
from alignment_lab.errors import LabError, suggestion
from alignment_lab.eval.metrics import Floats
from alignment_lab.eval.predictions import Predictions
from alignment_lab.eval.scores import Calibrated
from alignment_lab.models.probe import Probe
from alignment_lab.questions.question import Question
from alignment_lab.runs.fingerprint import Fingerprint
from alignment_lab.storage import read_json, write_json

FORMAT_VERSION = 2
WHOLE_TASK = ""
"""In place of a subject: the fit or the demonstrations that serve every subject."""


class MeantFor(Config):
    """The model and the prompts whose confidences a calibrator repairs."""

    model: str
    weights: str
    """The hub's commit, or a digest of the folder."""
    adapter: str | None
    """A digest of the adapter, at its scale."""
    adapter_scale: NonNegativeFloat = 1.0
    """The share of its strength at which the adapter was used."""
    precision: str
    task: str
    topic: str
    format: Format
    style: Style
    shots: int
    demonstrations: dict[str, list[Question]]
    """By subject."""
    instruction: str | None = None
    """The line below each question. This key and the next two are absent from format 1."""
    tokenizer: str | None = None
    chat_template: str | None = None
    wording: Wording = ENGLISH
    options: int | None = None
    """The most options that a scored question had."""
    probe: Probe | None = None
    """The model's answers to a few fixed questions, by which it is recognised behind a server."""

    @property
    def fingerprint(self) -> Fingerprint:
        parts = self.model_dump(include={"weights", "adapter", "precision", "shots", "format", "style"})
        digests = {"tokenizer": self.tokenizer, "chat template": self.chat_template}
        return Fingerprint(parts | {name: value for name, value in digests.items() if value})

    def task_instruction(self) -> str:
        """The instruction, which a calibrator of format 1 can recover if its task is a shipped one."""
        if self.instruction is None and self.task in bundled.names(bundled.TASKS):
            return read_mapping(bundled.TASKS / f"{self.task}.yaml").get("instruction", "")
        return self.instruction or ""


class FittedOn(Config):
    """The data behind a fit. A method that needs no data leaves all of it empty."""

    draw: int | None = None
    examples: dict[str, list[str]] = {}
    """The ids of the labelled examples, by subject."""
    predictions: int | None = None
    shortened: bool = False
    """Whether any prompt was too long, and lost demonstrations or was skipped."""
    base: str | None = None
    base_weights: str | None = None
    unlabelled: str | None = None
    labelled: str | None = None
    """The name of the file or the split that was given as --labelled."""


class Measured(Config):
    """How a calibrator did on the scored questions. Confidence is renormalised over the letters."""

    questions: int
    accuracy: float
    confidence: float
    ece: float
    ece_before: float
    ece_floor_95: float
    nll: float | None
    """This and `brier` are None if the method gives only a confidence."""
    nll_before: float
    brier: float | None
    coverage: float | None = None
    """The share of answer sets that held the right answer. This and `set_size` need answer sets."""
    set_size: float | None = None
    answered: float | None = None
    """The share of questions at or above the threshold, if one was asked for."""
    error_when_answered: float | None = None


class Calibrator(Config):
    format_version: int = FORMAT_VERSION
    method: str
    fits: dict[str, Fit]
    """One for the whole task, or one for each subject."""
    meant_for: MeantFor
    fitted_on: FittedOn = FittedOn()
    answer_sets: AnswerSets | None = None
    """Set by --coverage."""
    threshold: Threshold | None = None
    """Set by --max-error."""
    measured: Measured | None = None
    """Absent from format 1."""

    @classmethod
    def load(cls, path: str | Path) -> Self:
        content = read_json(Path(path).expanduser())
        if not (
            isinstance(content, dict) and isinstance(content.get("format_version"), int) and "fits" in content
        ):
            raise LabError(
                f"{path} is not a calibrator. Give a file from a calibration's calibrators/ folder."
            )
        if content["format_version"] > FORMAT_VERSION:
            raise LabError(f"{path} was written by a later alignment-lab. Upgrade to read it.")
        return validate(cls, content, str(path))

    def save(self, path: Path) -> None:
        fitted_on = self.fitted_on.model_dump(mode="json", exclude_unset=True)
        write_json(path, self.model_dump(mode="json") | {"fitted_on": fitted_on})

    @property
    def doubt(self) -> str | None:
        """Why a fit should not be trusted, such as a temperature at its bound. None if all are sound."""
        return next((fit.caution for fit in self.fits.values() if fit.caution), None)

    def with_meant_for(self, **changes: Any) -> Self:
        return self.model_copy(update={"meant_for": self.meant_for.model_copy(update=changes)})

    def fit_for(self, subject: str) -> Fit:
        return _fit_for(self.fits, subject)

    def apply(self, predictions: Predictions) -> Predictions:
        """Return the same predictions with calibrated confidences."""
        calibrated = apply_fits(self.fits, predictions.letter_logprobs, predictions.subjects)
        return replace(predictions, calibrated=calibrated)

    def confidence(self, logits: ArrayLike, subjects: ArrayLike | None = None) -> Floats:
        """Return the calibrated confidence in each row's top option. `subjects` is for fits per subject."""
        return apply_fits(self.fits, logits, subjects).confidence

    def probabilities(self, logits: ArrayLike, subjects: ArrayLike | None = None) -> Floats:
        """Return the (N, K) calibrated probabilities of the options, with 0 for those a question lacks."""
        return np.exp(option_logprobs(logits, apply_fits(self.fits, logits, subjects)))


def apply_fits(fits: Mapping[str, Fit], logits: ArrayLike, subjects: ArrayLike | None) -> Calibrated:
    """Calibrate each row with the fit of its subject, or with that of the whole task."""
    if WHOLE_TASK in fits or subjects is None:
        return _fit_for(fits, WHOLE_TASK).apply(logits)
    logits, subjects = np.asarray(logits), np.asarray(subjects)
    parts = [_fit_for(fits, name).apply(logits[subjects == name]) for name in np.unique(subjects).tolist()]
    back = np.argsort(np.argsort(subjects, kind="stable"))  # From the order of `parts` to that of the rows.
    logprobs = [part.logprobs for part in parts if part.logprobs is not None]
    confidence = np.concatenate([part.confidence for part in parts])
    return Calibrated(
        confidence[back], np.concatenate(logprobs)[back] if len(logprobs) == len(parts) else None
    )


def _fit_for(fits: Mapping[str, Fit], subject: str) -> Fit:
    if fit := fits.get(WHOLE_TASK) or fits.get(subject):
        return fit
    raise LabError(
        f"This calibrator was fitted per subject, and has no fit for the subject '{subject}'. "
        f"{suggestion(subject, fits)}"
    )
