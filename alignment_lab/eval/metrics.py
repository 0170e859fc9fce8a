"""Calibration metrics as plain functions on arrays, for N questions of K options.

`confidence` is (N,) in [0, 1], `correct` is (N,) of 0 and 1 or booleans, `probs` is (N, K) with rows
that sum to 1, and `answers` is (N,) counted from 0.

A `weighted_*` function does its checking and sorting once and returns the metric as a function of how
often each question counts. The metric itself counts each once; the bootstrap varies the counts.
"""

from collections.abc import Callable, Sized
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from alignment_lab.errors import LabError

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Statistic = Callable[[Floats], Floats]
"""Maps (..., N) counts of the questions to (...) values, with NaN where one is undefined."""

BINS = 10
# Wide enough for half-precision rounding, narrow enough to catch logits and unnormalised scores.
SUM_TOLERANCE = 0.01

_GRID_CELLS = 1024
_NARROWEST_KERNEL = 0.001  # About one grid cell.
_BISECTIONS = 14


class ReliabilityBins(NamedTuple):
    """Bin i is (edges[i], edges[i + 1]]. An empty bin has count 0, and NaN for the two means."""

    edges: Floats
    counts: Indices
    confidence: Floats
    accuracy: Floats

    def as_lists(self) -> dict[str, list[float | None]]:
        """Return the fields as lists for JSON, with None in place of NaN."""
        return {
            name: [None if value != value else value for value in each.tolist()]
            for name, each in self._asdict().items()
        }


def ece(confidence: ArrayLike, correct: ArrayLike, bins: int = BINS) -> float:
    """Expected calibration error over equal-width bins (lo, hi], with 0 in the first."""
    confidence, correct = _as_outcomes(confidence, correct)
    return float(weighted_ece(confidence, correct, bins)(np.ones_like(confidence)))


def ece_equal_mass(confidence: ArrayLike, correct: ArrayLike, bins: int = BINS) -> float:
    """ECE over bins of equal size in order of confidence; the first N mod `bins` hold one more.

    Questions of equal confidence each get the accuracy of their group, so the order of the rows does
    not matter when a group straddles two bins.
    """
    confidence, correct = _as_outcomes(confidence, correct)
    bins = as_count("bins", bins)
    levels, group, sizes = np.unique(confidence, return_inverse=True, return_counts=True)
    residuals = np.repeat(np.bincount(group, correct) / sizes - levels, sizes)
    size, larger = divmod(len(residuals), bins)
    index = np.repeat(np.arange(bins), size + (np.arange(bins) < larger))
    return float(ece_of_gaps(np.bincount(index, residuals), len(residuals)))


def smooth_ece(confidence: ArrayLike, correct: ArrayLike) -> float:
    """SmoothECE of Błasiok and Nakkiran (2023), which has no bins to choose.

    The residuals are smoothed by a Gaussian reflected at 0 and 1, whose width equals the result.
    """
    error_at = _smoothed_error(*_as_outcomes(confidence, correct))
    narrow, wide = _NARROWEST_KERNEL, 1.0
    for _ in range(_BISECTIONS):  # The error falls as the kernel widens, so there is one crossing.
        width = (narrow + wide) / 2
        narrow, wide = (width, wide) if error_at(width) > width else (narrow, width)
    return min(error_at(wide), 1.0)


def brier(probs: ArrayLike, answers: ArrayLike) -> float:
    """Squared error summed over options, averaged over questions: 0 is best, 2 is worst."""
    probs = _as_distributions(probs)
    return float(squared_errors(probs, as_answers(answers, probs.shape)).mean())


def nll(probs: ArrayLike, answers: ArrayLike) -> float:
    """Mean of -ln P(answer). Nothing is clipped: an answer of probability 0 makes it infinite."""
    probs = _as_distributions(probs)
    with np.errstate(divide="ignore"):
        logprobs = np.log(probs)
    return float(log_losses(logprobs, as_answers(answers, probs.shape)).mean())


def auroc(confidence: ArrayLike, correct: ArrayLike) -> float | None:
    """The chance that a right answer has more confidence than a wrong one, a tie counting half.

    None when the answers are all right or all wrong.
    """
    confidence, correct = _as_outcomes(confidence, correct)
    area = weighted_auroc(confidence, correct)(np.ones_like(confidence))
    return None if np.isnan(area) else float(area)


def reliability_bins(confidence: ArrayLike, correct: ArrayLike, bins: int = BINS) -> ReliabilityBins:
    """Count, mean confidence and accuracy in each of the bins that `ece` uses, empty ones included."""
    confidence, correct = _as_outcomes(confidence, correct)
    index = bin_index(confidence, bins)
    counts = np.bincount(index, minlength=bins)
    divisors = np.where(counts > 0, counts, np.nan)
    return ReliabilityBins(
        edges=_bin_edges(bins),
        counts=counts,
        confidence=np.bincount(index, confidence, minlength=bins) / divisors,
        accuracy=np.bincount(index, correct, minlength=bins) / divisors,
    )


# The metrics as functions of how often each question counts.


def weighted_mean(values: ArrayLike) -> Statistic:
    """Return the mean of (N,) values as a statistic for `bootstrap`."""
    column = as_array("values", values, ndim=1)

    def mean(weights: Floats) -> Floats:
        require_length("values", column, weights.shape[-1])
        return weights @ column / weights.sum(axis=-1)

    return mean


def weighted_ece(confidence: ArrayLike, correct: ArrayLike, bins: int = BINS) -> Statistic:
    """Return `ece` as a statistic for `bootstrap`."""
    confidence, correct = _as_outcomes(confidence, correct)
    used, index = np.unique(bin_index(confidence, bins), return_inverse=True)
    residuals = (index == np.arange(len(used))[:, None]) * (correct - confidence)  # (bins, N)

    def error(weights: Floats) -> Floats:
        require_length("confidence", confidence, weights.shape[-1])
        return ece_of_gaps(weights @ residuals.T, weights.sum(axis=-1))

    return error


def weighted_auroc(confidence: ArrayLike, correct: ArrayLike) -> Statistic:
    """Return `auroc` as a statistic for `bootstrap`."""
    confidence, correct = _as_outcomes(confidence, correct)
    order = np.argsort(confidence, kind="stable")
    right, wrong = order[correct[order] == 1], order[correct[order] == 0]
    below = np.searchsorted(confidence[wrong], confidence[right], side="left")
    not_above = np.searchsorted(confidence[wrong], confidence[right], side="right")

    def area(weights: Floats) -> Floats:
        require_length("confidence", order, weights.shape[-1])
        right_weights = weights.take(right, axis=-1)
        wrong_so_far = np.zeros((*weights.shape[:-1], len(wrong) + 1))
        np.cumsum(weights.take(wrong, axis=-1), axis=-1, out=wrong_so_far[..., 1:])
        pairs = right_weights.sum(axis=-1) * wrong_so_far[..., -1]
        beaten = wrong_so_far.take(below, axis=-1) + wrong_so_far.take(not_above, axis=-1)
        return np.vecdot(right_weights, beaten) / 2 / np.where(pairs > 0, pairs, np.nan)

    return area


# Formulas on arrays that are already checked.


def bin_index(confidence: Floats, bins: int) -> Indices:
    """Return the bin (lo, hi] of each confidence. A confidence of 0 is in the first."""
    return np.searchsorted(_bin_edges(bins)[1:-1], confidence, side="left")


def _bin_edges(bins: int) -> Floats:
    # A division gives the float that 0.3 denotes; linspace gives 0.30000000000000004.
    return np.arange(as_count("bins", bins) + 1) / bins


def ece_of_gaps(gaps: ArrayLike, n: float | Floats) -> Floats:
    """Compute ECE from each bin's number of right answers minus its summed confidence (last axis)."""
    return np.abs(gaps).sum(axis=-1) / n


def squared_errors(probs: Floats, answers: Indices) -> Floats:
    """Return each question's Brier score."""
    is_answer = np.arange(probs.shape[1]) == answers[:, None]  # (N, K)
    return np.square(probs - is_answer).sum(axis=1)


def log_losses(logprobs: Floats, answers: Indices) -> Floats:
    """Return each question's -ln P(answer)."""
    return 0.0 - logprobs[np.arange(len(answers)), answers]  # Plain negation would print -0.0.


def _smoothed_error(confidence: Floats, correct: Floats) -> Callable[[float], float]:
    """Return the integral of the absolute smoothed residual, as a function of the kernel's width.

    A kernel that reflects at 0 and 1 is the same as a plain kernel on a circle of length 2 that holds each
    point and its reflection. On a circle, Gaussian smoothing is one product in the Fourier domain.
    """
    position, residuals = confidence * _GRID_CELLS, correct - confidence
    node = position.astype(np.intp)
    passed_on = residuals * (position - node)  # Each point is shared between its two nearest nodes.
    circle = np.bincount(node, residuals - passed_on, minlength=2 * _GRID_CELLS)
    circle = circle + np.bincount(node + 1, passed_on, minlength=2 * _GRID_CELLS)
    spectrum = np.fft.rfft(circle).real  # The real part averages the points with their reflections.
    decay = -0.5 * np.square(np.pi * np.arange(len(spectrum)))

    def error_at(width: float) -> float:
        return float(ece_of_gaps(np.fft.irfft(spectrum * np.exp(decay * width**2)), len(confidence)))

    return error_at


# Checks on input.


def as_array(name: str, values: ArrayLike, ndim: int) -> Floats:
    """Convert to float64, and refuse empty input, NaN and the wrong number of dimensions."""
    shape = "one number a question" if ndim == 1 else "one row a question, padded to a common length"
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise LabError(f"{name} is not an array of numbers ({error}). Pass {shape}.") from error
    if array.size == 0:
        raise LabError(f"{name} is empty. Pass at least one question.")
    if array.ndim != ndim:
        raise LabError(f"{name} has shape {array.shape}. Pass {shape}.")
    refuse(name, array, np.isnan(array), "Score that question again, or leave it out.")
    return array


def as_probabilities(name: str, values: ArrayLike, ndim: int = 1) -> Floats:
    """Convert to float64, and refuse values outside [0, 1]."""
    array = as_array(name, values, ndim)
    remedy = "Pass probabilities from 0 to 1, not percentages, logits or log-probabilities."
    refuse(name, array, (array < 0) | (array > 1), remedy)
    return array


def as_answers(answers: ArrayLike, shape: tuple[int, ...]) -> Indices:
    """Convert to integers, and check that they are column numbers of an (N, K) array of this shape."""
    array = as_array("answers", answers, ndim=1)
    require_length("answers", array, shape[0])
    invalid = (array < 0) | (array >= shape[1]) | (array != np.floor(array))
    refuse("answers", array, invalid, f"Number the {shape[1]} options from 0 to {shape[1] - 1}.")
    return array.astype(np.intp)


def as_count(name: str, value: int, least: int = 1) -> int:
    """Check that `value` is a whole number no smaller than `least`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise LabError(f"{name} is {value!r}. Pass a whole number, {least} or more.")
    return int(value)


def require_length(name: str, array: Sized, n: int) -> None:
    """Refuse an array that does not have one entry for each of `n` questions."""
    if len(array) != n:
        raise LabError(f"{name} has {len(array)} entries for {n} questions. Pass one for each, in order.")


def refuse(name: str, array: Floats, invalid: NDArray[np.bool_], remedy: str) -> None:
    """Raise for the first invalid entry, giving its place and value."""
    if invalid.any():
        place = np.argwhere(invalid)[0]
        raise LabError(f"{name}{place.tolist()} is {array[tuple(place)]}. {remedy}")


def _as_outcomes(confidence: ArrayLike, correct: ArrayLike) -> tuple[Floats, Floats]:
    confidence, correct = as_probabilities("confidence", confidence), as_array("correct", correct, ndim=1)
    require_length("correct", correct, len(confidence))
    remedy = "Pass confidence first, then 1 or True for each right answer and 0 or False for each wrong one."
    refuse("correct", correct, (correct != 0) & (correct != 1), remedy)
    return confidence, correct


def _as_distributions(probs: ArrayLike) -> Floats:
    probs = as_probabilities("probs", probs, ndim=2)
    totals = probs.sum(axis=1)
    refuse("The sum of probs", totals, np.abs(totals - 1) > SUM_TOLERANCE, "Divide each row by its sum.")
    return probs
