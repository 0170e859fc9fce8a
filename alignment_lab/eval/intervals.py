"""Tools for your own statistics: a bootstrap, Wilson's interval, and the ECE that noise alone produces.

The intervals in result rows come from margins.py.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from alignment_lab.eval.metrics import (
    BINS,
    Floats,
    Statistic,
    as_count,
    as_probabilities,
    bin_index,
    ece_of_gaps,
)

RESAMPLES = 1000
NORMAL_95 = 1.959964
_DRAWS_AT_ONCE = 2**17  # Bounds the memory of the simulation, and keeps it in the cache.
_NORMAL_FROM = 100  # A count of right answers with more variance than this is drawn from a normal.


class NoiseFloor(NamedTuple):
    """The ECE of a perfectly calibrated model: its mean and its 95th percentile."""

    mean: float
    percentile_95: float


def bootstrap(
    statistics: Mapping[str, Statistic], n: int, *, seed: int = 0, resamples: int = RESAMPLES
) -> dict[str, list[float] | None]:
    """Return each statistic's 95% percentile interval [low, high] over resamples of `n` questions.

    A statistic receives (R, N) counts: how often each of R resamples drew each question. The counts depend
    only on `n` and `seed`. Resamples on which a statistic is NaN are left out, and None means that all were.
    """
    values: dict[str, list[Floats]] = {name: [] for name in statistics}
    for counts in _resample_counts(n, seed, resamples):
        for name, statistic in statistics.items():
            values[name].append(np.broadcast_to(statistic(counts), len(counts)))
    return {name: _central_95(np.concatenate(blocks)) for name, blocks in values.items()}


def _resample_counts(n: int, seed: int, resamples: int) -> Iterator[Floats]:
    """Yield how often each resample drew each of `n` questions, a few resamples at a time."""
    n, resamples, rng = as_count("n", n), as_count("resamples", resamples), generator(seed)
    step = max(1, _DRAWS_AT_ONCE // n)
    for start in range(0, resamples, step):
        size = min(step, resamples - start)
        drawn = rng.integers(n, size=(size, n)) + n * np.arange(size)[:, None]
        yield np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(np.float64)


def wilson_95(share: float, n: int) -> tuple[float, float]:
    """Return Wilson's 95% interval for a share of `n`. It has a width even when the share is 0 or 1."""
    weight = NORMAL_95**2 / n
    centre, half_width = share + weight / 2, np.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return float((centre - half_width) / (1 + weight)), float((centre + half_width) / (1 + weight))


def ece_noise_floor(
    confidence: ArrayLike, bins: int = BINS, *, seed: int = 0, draws: int = RESAMPLES
) -> NoiseFloor:
    """Simulate the ECE that would be seen if each answer were right with exactly its confidence.

    An ECE at or under `percentile_95` is no evidence of miscalibration. Row order does not matter.
    """
    confidence = np.sort(as_probabilities("confidence", confidence))
    draws, rng = as_count("draws", draws), generator(seed)
    by_bin = np.split(confidence, np.flatnonzero(np.diff(bin_index(confidence, bins))) + 1)
    gaps = np.column_stack([_right_answers(members, draws, rng) - members.sum() for members in by_bin])
    errors = ece_of_gaps(gaps, len(confidence))
    return NoiseFloor(float(errors.mean()), float(np.percentile(errors, 95)))


def _right_answers(confidence: Floats, draws: int, rng: np.random.Generator) -> Floats:
    """Simulate the number of right answers `draws` times, if each is right with its confidence."""
    variance = float(np.sum(confidence * (1 - confidence)))
    if variance > _NORMAL_FROM:
        return rng.normal(confidence.sum(), variance**0.5, draws)
    totals = np.zeros(draws)
    step = max(1, _DRAWS_AT_ONCE // draws)
    for start in range(0, len(confidence), step):
        chances = confidence[start : start + step, None].astype(np.float32)
        is_right = rng.random((len(chances), draws), dtype=np.float32) < chances
        totals += is_right.sum(axis=0, dtype=np.int32)
    return totals


def _central_95(values: Floats) -> list[float] | None:
    values = values[~np.isnan(values)]
    return np.percentile(values, [2.5, 97.5]).tolist() if len(values) else None


def generator(seed: int) -> np.random.Generator:
    """Return a random generator for a seed, which must be a whole number from 0."""
    return np.random.default_rng(as_count("seed", seed, least=0))
