"""Answer sets and the threshold for abstaining, each with a finite-sample guarantee.

Both are set on labelled questions that did not fit the calibrator, and hold for new questions that are
drawn as those were.
"""

from fractions import Fraction
from math import ceil, log
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt

from alignment_lab.config.schema import Config
from alignment_lab.eval.metrics import Floats, Indices

LEVEL = 0.95
"""The probability, over the labelled questions, that a threshold keeps its promise."""
_CANDIDATES = 100

Share = Annotated[float, Field(gt=0, lt=1)]
Probability = Annotated[float, Field(ge=0, le=1)]
Bools = NDArray[np.bool_]


class AnswerSets(Config):
    """Split-conformal sets (Sadinle et al., 2019), which hold the answer with probability `coverage`."""

    coverage: Share
    min_probability: Probability
    """An option is in the set if its calibrated probability is at least this. At 0, all options are."""
    questions: NonNegativeInt
    """How many held-out labelled questions set it."""
    needed: int | None = None
    """If those were too few: how many it takes."""

    def contain(self, probs: Floats, offered: Bools) -> Bools:
        """Return which of the (N, K) options are in each set. `offered` is false for padding."""
        return offered & (probs >= self.min_probability)


class Threshold(Config):
    """With probability `level`, at most `max_error` of the answers at or above `confidence` are wrong."""

    max_error: Share
    level: Share = LEVEL
    confidence: Probability | None
    """None if the labels support no threshold. The model then abstains on every question."""
    questions: NonNegativeInt
    """How many held-out labelled questions tested it."""
    needed: int | None = None
    """If there is no threshold: about how many it would take, or None if more are unlikely to help."""

    def abstains(self, confidence: Floats) -> Bools:
        return confidence < (np.inf if self.confidence is None else self.confidence)


def fit_answer_sets(probs: Floats, answers: Indices, coverage: float) -> AnswerSets:
    """Find the probability that a new question's right answer reaches with probability `coverage`."""
    wanted, count = Fraction(str(coverage)), len(answers)  # In floating point, 0.07 * 100 is over 7.
    rank = ceil((count + 1) * wanted)
    if rank > count:
        needed = ceil(wanted / (1 - wanted))
        return AnswerSets(coverage=coverage, min_probability=0, questions=count, needed=needed)
    of_answers = np.sort(probs[np.arange(count), answers])
    return AnswerSets(coverage=coverage, min_probability=of_answers[-rank], questions=count)


def fit_threshold(
    guide: tuple[Floats, Floats], held_out: tuple[Floats, Floats], max_error: float
) -> Threshold:
    """Find the lowest threshold that passes a fixed sequence of exact tests (Angelopoulos et al., 2021).

    Each argument is the confidence and the correctness of some questions. `guide` only chooses the
    sequence, which runs down from its most promising threshold, so it may have fitted the calibrator.
    Testing stops at the first failure, so any wrong pass needs one particular test to pass wrongly.
    """
    quantiles = np.quantile(guide[0], np.arange(1, _CANDIDATES) / _CANDIDATES, method="lower")
    candidates = np.unique([0.0, *quantiles])
    start = _p_values(*_counts(*guide, candidates), max_error).argmin()
    sequence = candidates[start::-1]
    passed = np.logical_and.accumulate(_p_values(*_counts(*held_out, sequence), max_error) <= 1 - LEVEL)
    count = len(held_out[0])
    if passed[0]:
        return Threshold(max_error=max_error, confidence=sequence[passed][-1], questions=count)
    growth = _growth_needed(*_counts(*held_out, candidates[start:]), max_error)
    fewest = ceil(log(1 - LEVEL) / log(1 - max_error))  # If every question were answered, and rightly.
    needed = round(count * growth) if growth else fewest if count < fewest else None
    return Threshold(max_error=max_error, confidence=None, questions=count, needed=needed)


def _counts(confidence: Floats, correct: Floats, thresholds: Floats) -> tuple[Indices, Indices]:
    """Count the answers at or above each threshold, and the wrong ones among them."""
    answered, wrong = (
        len(values) - np.searchsorted(np.sort(values), thresholds)
        for values in (confidence, confidence[correct == 0])
    )
    return answered, wrong


def _p_values(answered: Indices, wrong: Indices, max_error: float) -> Floats:
    """Return the chance of so few wrong answers if the error rate were `max_error`."""
    from scipy.special import bdtr  # Slow to import, and applying a threshold does not need it.

    return bdtr(wrong, answered, max_error)


def _growth_needed(answered: Indices, wrong: Indices, max_error: float) -> float | None:
    """Estimate how many times as many questions would pass a test that these fail, at the same rates."""
    failing = _p_values(answered, wrong, max_error) > 1 - LEVEL
    growth = np.geomspace(1, 1e5, 1200)
    more_answered = np.floor(np.outer(growth, answered[failing])).astype(int)
    more_wrong = np.floor(np.outer(growth, wrong[failing])).astype(int)
    passes = (_p_values(more_answered, more_wrong, max_error) <= 1 - LEVEL).any(axis=1)
    return float(growth[passes][0]) if passes.any() else None
