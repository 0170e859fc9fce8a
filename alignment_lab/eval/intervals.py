"""How far a figure can be trusted: bootstrap intervals, and the ECE that sampling alone produces."""

from collections.abc import Mapping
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
_DRAWS_AT_ONCE = 2**17  # Bounds the memory of the simulation, and keeps it in the cache.


class NoiseFloor(NamedTuple):
    """The ECE of a perfectly calibrated model: its mean and its 95th percentile."""

    mean: float
    percentile_95: float


def bootstrap(
    statistics: Mapping[str, Statistic], n: int, *, seed: int = 0, resamples: int = RESAMPLES
) -> dict[str, list[float] | None]:
    """The 95% percentile interval [low, high] of each statistic over resamples of `n` questions.

    A statistic receives (R, N) counts: how often each of R resamples drew each question. They depend
    only on `n` and `seed`. Those on which a statistic is NaN are left out, and None means that all were.
    """
    n, rng = as_count("n", n), _generator(seed)
    values = np.empty((as_count("resamples", resamples), len(statistics)))
    step = max(1, _DRAWS_AT_ONCE // n)
    for block in np.split(values, range(step, len(values), step)):
        drawn = rng.integers(n, size=(len(block), n)) + n * np.arange(len(block))[:, None]
        counts = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(np.float64)
        for column, statistic in zip(block.T, statistics.values(), strict=True):
            column[:] = statistic(counts)
    return {name: _central_95(column) for name, column in zip(statistics, values.T, strict=True)}


def ece_noise_floor(
    confidence: ArrayLike, bins: int = BINS, *, seed: int = 0, draws: int = RESAMPLES
) -> NoiseFloor:
    """The ECE seen if each answer were right with exactly its confidence, simulated `draws` times.

    An ECE at or under `percentile_95` is no evidence of miscalibration. Row order does not matter.
    """
    confidence = np.sort(as_probabilities("confidence", confidence))
    draws, rng = as_count("draws", draws), _generator(seed)
    by_bin = np.split(confidence, np.flatnonzero(np.diff(bin_index(confidence, bins))) + 1)
    gaps = np.column_stack([_right_answers(members, draws, rng) - members.sum() for members in by_bin])
    errors = ece_of_gaps(gaps, len(confidence))
    return NoiseFloor(float(errors.mean()), float(np.percentile(errors, 95)))


def _right_answers(confidence: Floats, draws: int, rng: np.random.Generator) -> Floats:
    """(draws,) numbers of right answers, each answer being right with its confidence."""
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


def _generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(as_count("seed", seed, least=0))
