"""Whether a model picks some letters far more often than they are right."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from alignment_lab.eval.metrics import Indices
from alignment_lab.questions.question import LETTERS

LEAST_EXCESS = 0.2
"""The share of all questions by which the favoured letters must exceed their share of the answers."""
_FALSE_ALARMS = 0.01


@dataclass(frozen=True)
class Crowding:
    letters: str
    predictions: float
    """These letters' share of the predictions."""
    answers: float
    """Their share of the right answers."""

    @property
    def excess(self) -> float:
        return self.predictions - self.answers


def crowding(predicted: Indices, answers: Indices) -> Crowding | None:
    """Find the favoured letters, if the excess is both large and beyond sampling noise.

    Each letter gets McNemar's one-sided test, with a continuity correction and Bonferroni's over the letters.
    """
    count, wrong = 1 + max(predicted.max(), answers.max()), predicted != answers
    picked, missed = (np.bincount(each[wrong], minlength=count) for each in (predicted, answers))
    critical = NormalDist().inv_cdf(1 - _FALSE_ALARMS / count)
    favoured = np.flatnonzero(picked - missed - 1 > critical * np.sqrt(picked + missed))
    shares = (float(np.isin(each, favoured).mean()) for each in (predicted, answers))
    found = Crowding("".join(LETTERS[index] for index in favoured), *shares)
    return found if found.excess >= LEAST_EXCESS else None
