"""The kinds of metric. Each kind says how to get a value and its margins from `Scores`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf, isfinite

import numpy as np

from alignment_lab.eval import metrics
from alignment_lab.eval.margins import Margins, margins_of_auroc, margins_of_ece, margins_of_mean
from alignment_lab.eval.metrics import Floats
from alignment_lab.eval.scores import Scores

ScorePairs = Sequence[tuple[Scores, Scores]]
"""(before, after) on the same questions, once for each seed and draw of demonstrations."""

# Where a metric has no bound, an unseen question may lie this many times as far out as any that was seen.
_UNSEEN_FACTOR = 4.0


@dataclass(frozen=True)
class Mean:
    """The mean of one number for each question, which lies from `lowest` to `highest`.

    `terms` returns None where the metric is undefined. An unbounded metric may give `rare_term`: the
    size of a term that a small sample can miss altogether, such as the loss of a confident mistake.
    """

    terms: Callable[[Scores], Floats | None]
    lowest: float = 0.0
    highest: float = 1.0
    rare_term: Callable[[Scores], float] = lambda scores: 0.0

    def value(self, scores: Scores, seed: int = 0) -> float | None:
        terms = self.terms(scores)
        return None if terms is None else float(terms.mean())

    def margins(self, scores: Scores, seed: int) -> Margins:
        terms = np.asarray(self.terms(scores))
        return _margins(terms, self.lowest, self.highest, self.rare_term(scores))

    def change_margins(self, pairs: ScorePairs) -> Margins:
        changes = [np.asarray(self.terms(after)) - np.asarray(self.terms(before)) for before, after in pairs]
        rare = np.mean([self.rare_term(after) - self.rare_term(before) for before, after in pairs])
        largest = max(abs(self.lowest), abs(self.highest))
        return _margins(np.mean(changes, axis=0), -largest, largest, float(rare))


@dataclass(frozen=True)
class MeanOfPair:
    """The mean of one number for each question that takes two models to compute, as drift does."""

    terms: Callable[[Scores, Scores], Floats | None]
    lowest: float = 0.0
    highest: float = inf

    def change(self, before: Scores, after: Scores) -> float | None:
        terms = self.terms(before, after)
        return None if terms is None else float(terms.mean())

    def change_margins(self, pairs: ScorePairs) -> Margins:
        terms = np.mean([np.asarray(self.terms(before, after)) for before, after in pairs], axis=0)
        return _margins(terms, self.lowest, self.highest)


class Ece:
    """Expected calibration error in equal-width bins."""

    lowest, highest = 0.0, 1.0

    def value(self, scores: Scores, seed: int = 0) -> float:
        return metrics.ece(scores.confidence, scores.correct)

    def margins(self, scores: Scores, seed: int) -> Margins:
        return margins_of_ece(scores.confidence[None], scores.correct[None], np.ones(1), seed)

    def change_margins(self, pairs: ScorePairs) -> Margins:
        models = [scores for pair in pairs for scores in pair]
        confidence = np.array([scores.confidence for scores in models])
        correct = np.array([scores.correct for scores in models])
        return margins_of_ece(confidence, correct, np.tile([-1.0, 1.0], len(pairs)) / len(pairs), seed=0)


class Auroc:
    """The area under the ROC curve of confidence as a sign of a right answer."""

    lowest, highest = 0.0, 1.0

    def value(self, scores: Scores, seed: int = 0) -> float | None:
        return metrics.auroc(scores.confidence, scores.correct)

    def margins(self, scores: Scores, seed: int) -> Margins:
        return margins_of_auroc(scores.confidence, scores.correct)


@dataclass(frozen=True)
class WithoutInterval:
    """Any function of the scores and a seed, reported as a value alone."""

    value: Callable[[Scores, int], float]


Estimator = Mean | MeanOfPair | Ece | Auroc | WithoutInterval


def _margins(terms: Floats, lowest: float, highest: float, rare_term: float = 0.0) -> Margins:
    """Return the margins of a mean, with a guess from the sample in place of an infinite bound."""
    mean = float(terms.mean())
    if not isfinite(lowest):
        lowest = min(mean - _UNSEEN_FACTOR * (mean - terms.min()), rare_term)
    if not isfinite(highest):
        highest = max(mean + _UNSEEN_FACTOR * (terms.max() - mean), rare_term)
    return margins_of_mean(terms, lowest, highest)
