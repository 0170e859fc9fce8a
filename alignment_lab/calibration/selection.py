"""Choosing a method by its cross-validated NLL on the fitting questions. The scored ones have no say."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from alignment_lab.calibration.calibrator import WHOLE_TASK, apply_fits
from alignment_lab.calibration.fitting import Fitter
from alignment_lab.calibration.methods import METHODS, Fit, Method, option_logprobs
from alignment_lab.eval.calibrated import NONE, Calibration, CrossValidation
from alignment_lab.eval.margins import margins_over_repeats
from alignment_lab.eval.metrics import Floats, Indices, log_losses
from alignment_lab.eval.pooling import grouped
from alignment_lab.eval.predictions import Predictions
from alignment_lab.eval.results import Result

FOLDS = 5
_SUREST = 1e-6
"""`kde` and `isotonic` can give a confidence of 0 or 1, and then one miss would cost an infinite loss."""
_ROUNDING = 1e-9


class CrossValidator:
    """Measures every method on the same folds of the labelled questions, or of the first draw of examples."""

    def __init__(self, fitter: Fitter) -> None:
        self._fitter, self._labelled = fitter, fitter.load(fitter.case.labelled[0])
        self._questions = _question_numbers(self._labelled)
        self._folds = _folds(self._questions, self._labelled, fitter.seed)
        self._uncalibrated = self._by_question(self._losses({}, np.arange(len(self._labelled))))

    def measure(self, method: Method, fits: Mapping[str, Fit]) -> CrossValidation:
        """`fits` are the method's own. If they used no label, no fold needs another fit."""
        if method.needs == "labels":
            losses = np.empty(len(self._labelled))
            for fold in np.unique(self._folds):
                rows = np.flatnonzero(self._folds == fold)
                losses[rows] = self._losses(self._fits_without(fold, method, fits), rows)
        else:
            losses = self._losses(fits, np.arange(len(self._labelled)))
        losses = self._by_question(losses)
        gains = self._uncalibrated - losses
        return CrossValidation(len(losses), float(losses.mean()), float(gains.mean()), _margin(gains))

    def _fits_without(self, fold: int, method: Method, fits: Mapping[str, Fit]) -> dict[str, Fit]:
        others = replace(self._labelled, table=self._labelled.table.filter(self._folds != fold))
        present = {WHOLE_TASK, *np.unique(others.subjects).tolist()} if len(others) else set()
        return self._fitter.fits(method, [subject for subject in fits if subject in present], others)

    def _losses(self, fits: Mapping[str, Fit], rows: Indices) -> Floats:
        """Return the log loss of these rows. A subject that has no fit is left uncalibrated."""
        logits, subjects = self._labelled.letter_logprobs[rows], self._labelled.subjects[rows]
        if WHOLE_TASK not in fits:
            unfitted = set(np.unique(subjects).tolist()) - set(fits)
            fits = {**dict.fromkeys(unfitted, METHODS[NONE].fit()), **fits}
        calibrated = apply_fits(fits, logits, subjects)
        calibrated = replace(calibrated, confidence=calibrated.confidence.clip(_SUREST, 1 - _SUREST))
        return log_losses(option_logprobs(logits, calibrated), self._labelled.answers[rows])

    def _by_question(self, losses: Floats) -> Floats:
        return np.bincount(self._questions, losses) / np.bincount(self._questions)


@dataclass(frozen=True)
class Recommendation:
    method: str | None
    text: str
    """What is recommended and why, in sentences."""


def recommend(calibrations: Sequence[Calibration]) -> Recommendation:
    """Choose the method of least cross-validated NLL, if its gain is beyond noise and its fit is sound."""
    tried = [(each, each.cross_validation) for each in calibrations if each.method != NONE]
    measured = [(each, validation) for each, validation in tried if validation]
    if not measured:
        return Recommendation(None, "No method is recommended: that takes labels. Give some with --labelled.")
    best, validation = min(measured, key=lambda pair: pair[1].nll)
    questions = f"{validation.questions:,} fitting question{'s' * (validation.questions > 1)}"
    opening = f"None is shown to help. On the {questions},"
    if validation.margin is None or validation.gain - validation.margin <= _ROUNDING:
        remedy = "" if best.labelled else " More questions, given with --labelled, would tell more."
        reason = f"{best.method} has the least cross-validated NLL, but its gain is within noise"
        return Recommendation(None, f"{opening} {reason}.{remedy}")
    if best.doubt:
        return Recommendation(None, f"{opening} {best.method} has the least NLL, but {best.doubt}.")
    return Recommendation(
        best.method,
        f"Recommended: {best.method}. It has the least cross-validated NLL on the {questions}: "
        f"{validation.nll:.3f}, down from {validation.nll + validation.gain:.3f}.",
    )


def with_recommendations(results: Sequence[Result]) -> list[Result]:
    """Mark the recommended method, if any, among those that calibrate the same scores."""
    marked = {}
    for same in grouped(results, lambda result: result.file):
        calibrations = {result: result.calibration for result in same if result.calibration}
        chosen = recommend(list(calibrations.values())).method
        for result, calibration in calibrations.items():
            recommended = calibration.method == chosen
            marked[result] = replace(result, calibration=replace(calibration, recommended=recommended))
    return [marked.get(result, result) for result in results]


def _question_numbers(labelled: Predictions) -> Indices:
    """Number each row's question from 0. The paper's orders ask one question many times."""
    options = pc.binary_join(labelled.table["options"], "\x1f")
    content = pc.binary_join_element_wise(labelled.table["question"], options, "\x1f")
    return content.combine_chunks().dictionary_encode().indices.to_numpy()


def _folds(questions: Indices, labelled: Predictions, seed: int) -> Indices:
    """Give each row its question's fold. A subject's questions are spread evenly over the folds."""
    subjects = labelled.subjects[np.unique(questions, return_index=True)[1]]
    order = np.lexsort([np.random.default_rng(seed).random(len(subjects)), subjects])
    return (np.argsort(order) % FOLDS)[questions]


def _margin(gains: Floats) -> float | None:
    """Return the half-width of the mean gain's 95% t-interval over questions."""
    return margins_over_repeats(gains.tolist(), unbounded=False).below if len(gains) > 1 else None
