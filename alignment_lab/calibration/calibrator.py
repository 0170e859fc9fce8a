"""A fitted calibrator as a small JSON file, which says how it was fitted and what it is meant for."""

from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from alignment_lab.calibration.methods import Fit, Method
from alignment_lab.config.prompt import Format, Style
from alignment_lab.config.schema import Config, validate
from alignment_lab.errors import LabError, suggestion
from alignment_lab.eval.metrics import Floats
from alignment_lab.questions.question import Question
from alignment_lab.storage import read_json, write_json

FORMAT_VERSION = 1
WHOLE_TASK = ""
"""The key of what serves every subject."""


class Purpose(Config):
    """The model and the prompts whose confidences a calibrator repairs."""

    model: str
    weights: str
    """The hub's commit, or a digest of the folder."""
    adapter: str | None
    """A digest of the adapter."""
    precision: str
    task: str
    topic: str
    format: Format
    style: Style
    shots: int
    demonstrations: dict[str, list[Question]]
    """By subject."""


class Calibrator(Config):
    format_version: int = FORMAT_VERSION
    method: Method
    fits: dict[str, Fit]
    """One for the whole task, or one for each subject."""
    meant_for: Purpose
    fitted_on: dict[str, Any]

    @classmethod
    def load(cls, path: str | Path) -> Self:
        content = read_json(Path(path).expanduser())
        if (
            not isinstance(content, dict)
            or not isinstance(content.get("format_version"), int)
            or "fits" not in content
        ):
            raise LabError(
                f"{path} is not a calibrator. Give a file from a calibration's calibrators/ folder."
            )
        if content["format_version"] > FORMAT_VERSION:
            raise LabError(f"{path} was written by a later alignment-lab. Upgrade to read it.")
        return validate(cls, content, str(path))

    def save(self, path: Path) -> None:
        write_json(path, self.model_dump(mode="json"))

    def fit_for(self, subject: str) -> Fit:
        if fit := self.fits.get(WHOLE_TASK) or self.fits.get(subject):
            return fit
        raise LabError(
            f"This calibrator was fitted per subject, and has no fit for the subject '{subject}'. "
            f"{suggestion(subject, self.fits)}"
        )

    def confidence(self, logits: ArrayLike, subjects: ArrayLike | None = None) -> Floats:
        """The calibrated confidence in each row's top option. `subjects` is for fits per subject."""
        if WHOLE_TASK in self.fits or subjects is None:
            return self.fit_for(WHOLE_TASK).confidence(logits)
        logits, subjects = np.asarray(logits), np.asarray(subjects)
        confidence = np.empty(len(logits))
        for subject in np.unique(subjects):
            confidence[subjects == subject] = self.fit_for(str(subject)).confidence(
                logits[subjects == subject]
            )
        return confidence
