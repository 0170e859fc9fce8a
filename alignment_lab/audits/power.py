"""About how many questions it would take to show a change that the present ones cannot."""

from math import ceil, sqrt

import numpy as np

from alignment_lab.eval.estimators import Ece, Mean
from alignment_lab.eval.intervals import NORMAL_95
from alignment_lab.eval.paired import Change, Pair
from alignment_lab.eval.registry import METRICS

SMALLEST_CHANGE = 0.02
"""A change that is shown to be smaller than this counts as none."""
MOST_QUESTIONS = 100_000
# To be shown four times in five, a change must exceed its margin by so many standard errors.
_NORMAL_80 = 0.84
_GROWTH = 1.15


def is_undecided(change: Change) -> bool:
    """Whether the interval holds both zero and a change that would matter."""
    if change.low is None or change.high is None:
        return True
    return not change.direction and max(-change.low, change.high) > SMALLEST_CHANGE


def size_to_show(change: Change) -> float:
    """Return the size that was seen or, as a tiny one is mostly noise, the smallest that matters."""
    return max(abs(change.value), SMALLEST_CHANGE)


def questions_needed(pair: Pair, metric: str, change: Change) -> int | None:
    """Estimate how many questions would show a true change of `size_to_show` four times in five.

    The questions are repeated until the interval is narrow enough. Its width does not simply fall with the
    square root of their number, as it allows for rare questions and for the bias of ECE.
    Return None if `MOST_QUESTIONS` would not do.
    """
    estimator, present = METRICS[metric].estimator, len(pair.before)
    assert isinstance(estimator, Mean | Ece)

    def suffices(count: int) -> bool:
        index = np.arange(count) % present
        margins = estimator.change_margins([(pair.before.take(index), pair.after.take(index))])
        towards_zero = margins.below if change.value >= 0 else margins.above
        if isinstance(estimator, Mean):
            terms = np.asarray(estimator.terms(pair.after)) - np.asarray(estimator.terms(pair.before))
            error = terms.std() / sqrt(count)
        else:
            error = towards_zero / NORMAL_95
        return towards_zero + _NORMAL_80 * error <= size_to_show(change)

    too_few, enough = present, 2 * present
    while not suffices(enough):
        if enough >= MOST_QUESTIONS:
            return None
        too_few, enough = enough, min(4 * enough, MOST_QUESTIONS)
    while enough > max(_GROWTH * too_few, too_few + 1):
        middle = round((too_few * enough) ** 0.5)
        too_few, enough = (too_few, middle) if suffices(middle) else (middle, enough)
    unit = 10 ** max(len(str(enough)) - 2, 1)
    return ceil(enough / unit) * unit
