"""The change from one model to another on the same questions, and how much of it may be noise.

N questions, K options, R resamples. docs/comparing.md has the method and its coverage in simulation.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import hypot, inf, sqrt
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from alignment_lab.eval.intervals import NORMAL_95, resample_counts, student_95
from alignment_lab.eval.measures import renormalize
from alignment_lab.eval.metrics import BINS, Floats, Indices, bin_index, defined, ece_of_gaps

OF_ONE_MODEL = ("accuracy", "confidence", "overconfidence", "ece", "format_prob", "letter_mass")
METRICS = (*OF_ONE_MODEL, "drift")
_POSSIBLE = {"drift": (0.0, inf), "overconfidence": (-2.0, 2.0)}
_ROUNDING = 1e-5  # A smaller change may come from the order of float32 sums alone.
_CELLS_AT_ONCE = 2**20


@dataclass(frozen=True, eq=False)
class Scores:
    """One model's raw log-probabilities, as `measure` takes them."""

    letter_logprobs: Floats
    answers: Indices
    format_logprob: Floats | None = None

    def take(self, index: Indices) -> "Scores":
        letters = self.letter_logprobs[index]
        width = np.isfinite(letters).sum(axis=1).max()  # so that the padding depends on these alone
        identifier = None if self.format_logprob is None else self.format_logprob[index]
        return Scores(letters[:, :width], self.answers[index], identifier)

    @cached_property
    def correct(self) -> Floats:
        return (self.letter_logprobs.argmax(axis=1) == self.answers).astype(np.float64)

    @cached_property
    def confidence(self) -> Floats:
        return np.exp(np.minimum(self.letter_logprobs.max(axis=1), 0.0))

    @cached_property
    def figures(self) -> Floats:
        """In the order of OF_ONE_MODEL, with NaN for one that is undefined."""
        return _figures(self._terms().mean(axis=0))

    @property
    def resampled(self) -> Floats:
        """(R, figures). All scores of N questions get the same resamples, which is what pairs them."""
        return _figures(self._resampled_terms)

    @cached_property
    def ece_bias(self) -> float:
        """What noise adds to the ECE, if each bin's true gap is one standard error nearer to zero."""
        gaps = self._resampled_terms[:, 4:]  # (R, bins)
        noise = gaps - gaps.mean(axis=0)
        smallest = np.maximum(np.abs(gaps.mean(axis=0)) - noise.std(axis=0), 0.0)
        return float((np.abs(smallest + noise).mean(axis=0) - smallest).sum())

    @cached_property
    def _resampled_terms(self) -> Floats:
        return _resampled_means(self._terms())

    def _terms(self) -> Floats:
        """(N, 4 + bins). Every figure follows from the means of these, so one product resamples all."""
        identifier = (
            np.full(len(self.answers), np.nan) if self.format_logprob is None else self.format_logprob
        )
        shares = np.minimum([np.exp(identifier), np.exp(self.letter_logprobs).sum(axis=1)], 1.0)
        in_bin = bin_index(self.confidence, BINS)[:, None] == np.arange(BINS)
        gaps = in_bin * (self.correct - self.confidence)[:, None]
        return np.column_stack([self.correct, self.confidence, *shares, gaps])


@dataclass(frozen=True)
class Pair:
    """Row i of both is the same question."""

    before: Scores
    after: Scores
    seed: int | None = None
    draw: int = 0


@dataclass(frozen=True)
class Change:
    """After less before, with its 95% interval. Drift has neither, and one question has no interval."""

    value: float
    low: float | None = None
    high: float | None = None
    before: float | None = None
    after: float | None = None

    @property
    def direction(self) -> int:
        """1 or -1 if the interval lies to that side of zero, and otherwise 0."""
        if self.low is None or self.high is None:
            return 0
        return (self.low > _ROUNDING) - (self.high < -_ROUNDING)


def answer_drift(before: Scores, after: Scores) -> Floats:
    """Each question's KL(before, after) in nats, both renormalised over the letters."""
    (probs, ours), (_, theirs) = renormalize(before.letter_logprobs), renormalize(after.letter_logprobs)
    log_ratio = np.subtract(ours, theirs, out=np.zeros_like(probs), where=probs > 0)
    return np.maximum((probs * log_ratio).sum(axis=1), 0.0)


def point_figures(before: Scores, after: Scores) -> dict[str, float | None]:
    """Those of `after`, and its drift from `before`."""
    values = [*after.figures, answer_drift(before, after).mean()]
    return dict(zip(METRICS, map(defined, values), strict=True))


def paired_changes(pairs: Sequence[Pair]) -> dict[str, Change]:
    """The mean change over `pairs`, one for each seed and draw. An undefined metric is left out.

    Each end of an interval adds in quadrature the reach due to questions, which is a bootstrap's, and
    those due to seeds and draws, which are Student's: two or three values are too few to resample.
    """
    n = len(pairs[0].before.answers)
    drifts = np.array([answer_drift(pair.before, pair.after) for pair in pairs])  # (pairs, N)
    each = np.column_stack([[p.after.figures - p.before.figures for p in pairs], drifts.mean(axis=1)])
    shifts = np.mean([pair.after.resampled - pair.before.resampled for pair in pairs], axis=0)
    resampled = np.column_stack([shifts, _resampled_means(drifts.mean(axis=0)[:, None])])
    levels = np.mean([[pair.before.figures, pair.after.figures] for pair in pairs], axis=0).T.tolist()
    changes = {}
    for column, metric in enumerate(METRICS):
        value = float(each[:, column].mean())
        if np.isnan(value):
            continue
        ends: tuple[float | None, float | None] = (None, None)
        if n > 1:
            ends = _interval(metric, pairs, each[:, column], resampled[:, column])
        changes[metric] = Change(value, *ends, *(levels[column] if metric in OF_ONE_MODEL else ()))
    return changes


def _interval(metric: str, pairs: Sequence[Pair], values: Floats, resampled: Floats) -> tuple[float, float]:
    """`values` are the pairs' changes, and `resampled` is their mean in each resample."""
    n, value = len(pairs[0].before.answers), float(values.mean())
    # Centred, as resampling inflates an ECE a second time. Widened, as percentiles run narrow at small N.
    widening = student_95(n - 1) / NORMAL_95 * sqrt(n / (n - 1))
    below, above = np.percentile(resampled - resampled.mean(), [2.5, 97.5]) * widening
    others = list(_repeat_reaches(pairs, values))
    if metric in ("accuracy", "overconfidence"):
        # A resample cannot flip an answer: allow for one more won and one more lost.
        others.append(NORMAL_95 * sqrt(2) / n)
    low, high = value - hypot(below, *others), value + hypot(above, *others)
    if metric == "ece":  # Noise inflates the two ECEs unequally: extend one end by the difference.
        bias = fmean(pair.after.ece_bias - pair.before.ece_bias for pair in pairs)
        low, high = min(low, low - bias), max(high, high - bias)
    least, most = _POSSIBLE.get(metric, (-1.0, 1.0))
    return max(low, least), min(high, most)


def _repeat_reaches(pairs: Sequence[Pair], values: Floats) -> Iterator[float]:
    factors: list[list[Hashable]] = [[pair.seed for pair in pairs], [pair.draw for pair in pairs]]
    for labels in factors:
        means = [values[[label == level for label in labels]].mean() for level in dict.fromkeys(labels)]
        if len(means) > 1:
            yield student_95(len(means) - 1) * float(np.std(means, ddof=1)) / sqrt(len(means))


def _figures(means: Floats) -> Floats:
    accuracy, confidence, format_prob, letter_mass = np.moveaxis(means[..., :4], -1, 0)
    ece = ece_of_gaps(means[..., 4:], 1)
    return np.stack([accuracy, confidence, confidence - accuracy, ece, format_prob, letter_mass], axis=-1)


def _resampled_means(terms: Floats) -> Floats:
    """(R, C) from (N, C)."""
    counts, step = _counts(len(terms)), max(1, _CELLS_AT_ONCE // len(terms))
    blocks = [
        counts[start : start + step].astype(np.float64) @ terms for start in range(0, len(counts), step)
    ]
    return np.concatenate(blocks) / len(terms)


@lru_cache(maxsize=2)
def _counts(n: int) -> NDArray[np.uint8]:
    return np.concatenate([block.astype(np.uint8) for block in resample_counts(n)])
