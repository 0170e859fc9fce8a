"""Every figure of a result row, from a model's log-probabilities."""

from string import ascii_uppercase
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from alignment_lab.errors import LabError
from alignment_lab.eval import metrics
from alignment_lab.eval.intervals import bootstrap, ece_noise_floor
from alignment_lab.eval.metrics import Floats, Indices, Statistic

_NOT_LOGPROBS = "Pass natural log-probabilities, not probabilities or logits."


def measure(
    letter_logprobs: ArrayLike,
    answers: ArrayLike,
    format_logprob: ArrayLike | None = None,
    *,
    seed: int = 0,
    intervals: bool = True,
) -> dict[str, Any]:
    """The figures defined in docs/metrics.md, ready for JSON. An undefined figure or interval is None.

    `letter_logprobs` is (N, K): log P(letter) over the whole vocabulary, with -inf for the options a
    question lacks. `answers` is (N,) from 0, and `format_logprob` is (N,). The prediction is the most
    probable letter, the earliest in a tie. `seed` fixes the intervals and the noise floors.
    """
    logprobs, answers = _as_predictions(letter_logprobs, answers)
    n = len(answers)
    predicted = logprobs.argmax(axis=1)
    correct = (predicted == answers).astype(np.float64)
    probs, normalized_logprobs = renormalize(logprobs)
    confidences = {"": _probability(logprobs.max(axis=1)), "_normalized": probs.max(axis=1)}

    statistics = {
        "accuracy": metrics.weighted_mean(correct),
        "letter_mass": metrics.weighted_mean(_total_probability("letter_logprobs", logprobs)),
        "format_prob": _format_statistic(format_logprob, n),
        "brier": metrics.weighted_mean(metrics.squared_errors(probs, answers)),
        "nll": metrics.weighted_mean(metrics.log_losses(normalized_logprobs, answers)),
    }
    for suffix, confidence in confidences.items():
        statistics |= _confidence_statistics(confidence, correct, suffix)

    row: dict[str, Any] = {"n": n}
    row |= {name: metrics.defined(statistic(np.ones(n))) for name, statistic in statistics.items()}
    for suffix, confidence in confidences.items():
        row |= _figures_without_intervals(confidence, correct, suffix, seed)
    row["chance"] = float(np.mean(1 / np.isfinite(logprobs).sum(axis=1)))
    row["predicted_letters"] = _letter_shares(predicted, logprobs)
    if intervals:
        row["intervals"] = bootstrap(statistics, n, seed=seed)
    return row


def _confidence_statistics(confidence: Floats, correct: Floats, suffix: str) -> dict[str, Statistic]:
    return {
        f"confidence{suffix}": metrics.weighted_mean(confidence),
        f"ece{suffix}": metrics.weighted_ece(confidence, correct),
        f"overconfidence{suffix}": metrics.weighted_mean(confidence - correct),
        f"auroc{suffix}": metrics.weighted_auroc(confidence, correct),
    }


def _figures_without_intervals(
    confidence: Floats, correct: Floats, suffix: str, seed: int
) -> dict[str, float]:
    floor = ece_noise_floor(confidence, seed=seed)
    return {
        f"ece_equal_mass{suffix}": metrics.ece_equal_mass(confidence, correct),
        f"ece_smooth{suffix}": metrics.smooth_ece(confidence, correct),
        f"ece_floor{suffix}": floor.mean,
        f"ece_floor_95{suffix}": floor.percentile_95,
    }


def _format_statistic(format_logprob: ArrayLike | None, n: int) -> Statistic:
    if format_logprob is None:
        return lambda weights: np.full(weights.shape[:-1], np.nan)
    logprobs = metrics.as_array("format_logprob", format_logprob, ndim=1)
    metrics.require_length("format_logprob", logprobs, n)
    return metrics.weighted_mean(_total_probability("format_logprob", logprobs[:, None]))


def _letter_shares(predicted: Indices, logprobs: Floats) -> dict[str, float]:
    """The share of predictions for each letter that some question offers."""
    shares = np.bincount(predicted, minlength=logprobs.shape[1]) / len(predicted)
    offered = np.flatnonzero(np.isfinite(logprobs).any(axis=0))
    return {ascii_uppercase[option]: float(shares[option]) for option in offered}


def renormalize(logprobs: Floats) -> tuple[Floats, Floats]:
    """Probabilities and log-probabilities over the letters alone, safe where exp(logprobs) is 0."""
    shifted = logprobs - logprobs.max(axis=1, keepdims=True)
    odds = np.exp(shifted)
    totals = odds.sum(axis=1, keepdims=True)
    # Dividing keeps K equal letters at exactly 1/K, which is a bin's edge for K = 2, 5 and 10.
    return odds / totals, shifted - np.log(totals)


def _probability(logprobs: Floats) -> Floats:
    return np.exp(np.minimum(logprobs, 0.0))


def _total_probability(name: str, logprobs: Floats) -> Floats:
    """Each row's summed probability. Rounding may take it just over 1; more than that is refused."""
    with np.errstate(over="ignore"):
        totals = np.exp(logprobs).sum(axis=1)
    metrics.refuse(f"The probability in {name}", totals, totals > 1 + metrics.SUM_TOLERANCE, _NOT_LOGPROBS)
    return np.minimum(totals, 1.0)


def _as_predictions(letter_logprobs: ArrayLike, answers: ArrayLike) -> tuple[Floats, Indices]:
    logprobs = metrics.as_array("letter_logprobs", letter_logprobs, ndim=2)
    if logprobs.shape[1] > len(ascii_uppercase):
        raise LabError(
            f"letter_logprobs has {logprobs.shape[1]} columns, and the letters end at Z. "
            "Pass one row a question and one column an option."
        )
    metrics.refuse("letter_logprobs", logprobs, np.isposinf(logprobs), _NOT_LOGPROBS)
    answers = metrics.as_answers(answers, logprobs.shape)
    lacking = np.flatnonzero(np.isinf(metrics.log_losses(logprobs, answers)))
    if len(lacking):
        raise LabError(
            f"answers[{lacking[0]}] is {answers[lacking[0]]}, but that option's log-probability is -inf, "
            "which marks an option the question lacks. Number the options from 0."
        )
    return logprobs, answers
