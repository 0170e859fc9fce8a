"""The metrics of one model on one task. A result becomes a dict only when it is written as JSON."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import JsonValue

from alignment_lab.config.prompt import PromptConfig
from alignment_lab.eval.calibrated import Calibration
from alignment_lab.eval.checks import CheckResults
from alignment_lab.eval.measures import Measurements, measure_scores
from alignment_lab.eval.predictions import Predictions, PredictionsFile
from alignment_lab.eval.unlisted import Unlisted
from alignment_lab.runs.fingerprint import Fingerprint
from alignment_lab.runs.model_ref import ModelRef
from alignment_lab.runs.run import Run

_TOKENS_SHOWN = 5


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
    unlisted: Unlisted | None = None
    instead_of_identifier: Mapping[str, float] = field(default_factory=dict, repr=False)
    instead_of_letter: Mapping[str, float] = field(default_factory=dict, repr=False)
    final: bool = True
    """False for the checkpoints before the last."""
    base: Measurements | None = field(default=None, repr=False)
    """For those checkpoints: the base model's metrics on the same subset of the questions."""
    calibration: Calibration | None = None
    also_in: tuple[Path, ...] = field(default=(), repr=False)
    """Other run directories that hold the very same scores."""
    checks: CheckResults = field(default=CheckResults(), repr=False)
    """What `--rotate` and `--generate` found."""

    @classmethod
    def of(cls, predictions: Predictions, file: PredictionsFile, **more: Any) -> Self:
        """Measure stored predictions. `more` sets `final`, `base`, `calibration` or `checks`."""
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
            unlisted=Unlisted.of(predictions),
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
            **(self.unlisted.row_keys() if self.unlisted else {}),
            "instead_of_identifier": dict(self.instead_of_identifier),
            "instead_of_letter": dict(self.instead_of_letter),
            **self.metrics.to_json(),
            "subjects": {name: metrics.to_json() for name, metrics in self.subjects.items()},
            "final": self.final,
            "fingerprint": dict(self.fingerprint.parts),
        }
        row = self.checks.add_to(row)
        if self.base:
            row["base"] = self.base.to_json()
        return self.calibration.add_to(row, self.predictions.scores) if self.calibration else row


def record(run: Run, model: ModelRef, config: Mapping[str, JsonValue], results: Sequence[Result]) -> None:
    """Store one model's results in the run directory, with the recipe or the options that gave them."""
    run.record_rows(model, config, [result.to_json() for result in results])


def _commonest(predictions: Predictions, column: str) -> dict[str, float]:
    """The tokens that the model most often preferred, each with its share of the questions."""
    counts = Counter(predictions.table[column].drop_null().to_pylist())
    return {token: count / len(predictions) for token, count in counts.most_common(_TOKENS_SHOWN)}
