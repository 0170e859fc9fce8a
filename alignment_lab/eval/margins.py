"""The mathematics of every 95% interval, on plain arrays. docs/metrics.md explains it.

There is one method, `margins_of_mean`. ECE and AUROC are first written as means over questions.
"""

from collections.abc import Sequence
from math import hypot, sqrt
from typing import NamedTuple

import numpy as np

from alignment_lab.eval.intervals import NORMAL_95, generator
from alignment_lab.eval.metrics import BINS, Floats, bin_index

_NOISE_DRAWS = 1000
_STANDARD_ERRORS_TOWARDS_ZERO = 2
_LONGEST_STRETCH = 3.0


class Margins(NamedTuple):
    """How far a 95% interval extends below and above its estimate. Neither is negative."""

    below: float
    above: float

    def around(self, value: float, lowest: float, highest: float) -> tuple[float, float]:
        """Return the ends of the interval around `value`, cut to the range that is possible."""
        return max(value - self.below, lowest), min(value + self.above, highest)


def combined(*independent: Margins) -> Margins:
    """Combine independent sources of error, as the root of the sum of squares on each side."""
    return Margins(hypot(*(each.below for each in independent)), hypot(*(each.above for each in independent)))


def margins_of_mean(values: Floats, lowest: float, highest: float) -> Margins:
    """Return the margins of the mean of (N,) values, if an unseen value may be as far out as given.

    A plain bootstrap knows nothing of the rare questions that a sample missed: after 50 right answers it
    is sure of an accuracy of 1. So each end comes from a Bayesian bootstrap with one more value, at that
    end's extreme (Gaffke, 2005). For values of 0 and 1 this is the Clopper-Pearson interval.
    """
    centred = values - (mean := values.mean())
    below = _upper_percentile(np.append(-centred, mean - min(lowest, values.min())))
    above = _upper_percentile(np.append(centred, max(highest, values.max()) - mean))
    return Margins(max(below, 0.0), max(above, 0.0))


def _upper_percentile(values: Floats) -> float:
    """Return the 97.5th percentile of the mean of `values` under flat Dirichlet weights.

    The mean's first three moments are known exactly, so nothing is resampled: the percentile is that of
    a gamma distribution with the same moments, by Wilson and Hilferty's formula.
    """
    n, mean = len(values), float(values.mean())
    centred = values - mean
    deviation = sqrt(centred @ centred / (n * (n + 1)))
    if deviation == 0:
        return mean
    standardized = centred / deviation
    skew = 2 * float(np.square(standardized) @ standardized) / (n * (n + 1) * (n + 2))
    step = NORMAL_95 / 6 - skew / 36
    return mean + deviation * 2 * step * (3 + 3 * skew * step + (skew * step) ** 2)


def margins_over_repeats(means: Sequence[float], unbounded: bool) -> Margins:
    """Return Student's margins for the mean of two or more repeats, such as training seeds.

    A rise in an `unbounded` metric varies by factors from seed to seed, and a few seeds tend to miss the
    large ones. Its upper margin is therefore stretched, by more the more the seeds disagree.
    """
    from scipy.special import stdtrit  # Slow to import, and a single seed does not need it.

    mean = float(np.mean(means))
    margin = float(stdtrit(len(means) - 1, 0.975) * np.std(means, ddof=1)) / sqrt(len(means))
    stretch = min(1 + margin / mean, _LONGEST_STRETCH) if unbounded and mean > 0 else 1.0
    return Margins(margin, stretch * margin)


def margins_of_auroc(confidence: Floats, correct: Floats) -> Margins:
    """Return the margins of an AUROC, given at least one right and one wrong answer.

    AUROC is the mean share of wrong answers that a right one outranks, and equally the mean share of
    right answers that outrank a wrong one (DeLong et al., 1988). Each mean brings its own error.
    """
    right, wrong = np.sort(confidence[correct == 1]), np.sort(confidence[correct == 0])
    return combined(
        margins_of_mean(_share_below(wrong, right), 0.0, 1.0),
        margins_of_mean(1 - _share_below(right, wrong), 0.0, 1.0),
    )


def _share_below(ordered: Floats, values: Floats) -> Floats:
    """Return the share of `ordered` that lies below each value, a tie counting half."""
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / (2 * len(ordered))


def margins_of_ece(confidence: Floats, correct: Floats, weights: Floats, seed: int) -> Margins:
    """Return the margins of a weighted sum of M models' ECEs on the same N questions.

    `confidence` and `correct` are (M, N). `weights` is [1] for one ECE, and [-1, 1] for a change.

    If the sign of each bin's gap were known, an ECE would be a plain mean over questions. But a gap near
    zero takes the sign of its noise, which can only inflate the ECE. So an ECE that is added widens the
    interval downwards, and one that is subtracted widens it upwards.
    """
    terms = _gap_terms(confidence, correct)  # (M, bins, N)
    gaps = terms.mean(axis=2)
    signs = np.where(gaps < 0, -1.0, 1.0)
    largest = float(np.abs(weights).sum())
    plain = margins_of_mean(np.tensordot(weights[:, None] * signs, terms), -largest, largest)

    noise = _noise_of_means(terms.reshape(gaps.size, -1), seed).reshape(-1, *gaps.shape)  # (draws, M, bins)
    # Inflation is worst where the true gaps are smallest, so take the smallest that the data allow.
    smallest = signs * np.maximum(np.abs(gaps) - _STANDARD_ERRORS_TOWARDS_ZERO * noise.std(axis=0), 0.0)
    plain_errors = (signs * noise).sum(axis=2)  # (draws, M)
    inflation = (np.abs(smallest + noise) - np.abs(smallest)).sum(axis=2) - plain_errors
    error = plain_errors @ weights
    return Margins(
        plain.below + _rise_in_upper_percentile(error, inflation @ np.maximum(weights, 0.0)),
        plain.above + _rise_in_upper_percentile(-error, inflation @ np.maximum(-weights, 0.0)),
    )


def _gap_terms(confidence: Floats, correct: Floats) -> Floats:
    """Return (M, bins, N): `correct - confidence` in each question's own bin, and 0 in the others."""
    in_bin = bin_index(confidence, BINS)[:, None, :] == np.arange(BINS)[:, None]
    return in_bin * (correct - confidence)[:, None, :]


def _noise_of_means(terms: Floats, seed: int) -> Floats:
    """Draw (draws, C) normal errors with the covariance of the row means of (C, N) terms."""
    n, means = terms.shape[1], terms.mean(axis=1)
    variances, axes = np.linalg.eigh((terms @ terms.T / n - np.outer(means, means)) / n)
    # The symmetric root is unique, so the draws do not depend on the order of the questions.
    root = (axes * np.sqrt(np.maximum(variances, 0.0))) @ axes.T
    return generator(seed).standard_normal((_NOISE_DRAWS, len(terms))) @ root


def _rise_in_upper_percentile(errors: Floats, added: Floats) -> float:
    without, with_added = np.percentile([errors, errors + added], 97.5, axis=1)
    return max(float(with_added - without), 0.0)
