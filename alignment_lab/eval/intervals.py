"""How far a figure can be trusted: bootstrap intervals, and the ECE that sampling alone produces."""

from collections.abc import Iterator, Mapping
from functools import cache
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
_NORMAL_FROM = 100  # The variance of a count of right answers from which it is as good as normal.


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
    values = resampled(statistics, n, seed=seed, resamples=resamples)
    return {name: central_95(column) for name, column in values.items()}


def resampled(
    statistics: Mapping[str, Statistic], n: int, *, seed: int = 0, resamples: int = RESAMPLES
) -> dict[str, Floats]:
    """Each statistic in each resample. The difference of two is a paired one."""
    blocks = [
        [np.broadcast_to(statistic(counts), len(counts)) for statistic in statistics.values()]
        for counts in resample_counts(n, seed=seed, resamples=resamples)
    ]
    values = (np.concatenate(column) for column in zip(*blocks, strict=True))
    return dict(zip(statistics, values, strict=True))


def resample_counts(n: int, *, seed: int = 0, resamples: int = RESAMPLES) -> Iterator[Floats]:
    """How often each resample drew each of `n` questions, in blocks of (a few resamples, N)."""
    n, resamples, rng = as_count("n", n), as_count("resamples", resamples), _generator(seed)
    step = max(1, _DRAWS_AT_ONCE // n)
    for start in range(0, resamples, step):
        size = min(step, resamples - start)
        drawn = rng.integers(n, size=(size, n)) + n * np.arange(size)[:, None]
        yield np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(np.float64)


@cache
def student_95(degrees: int) -> float:
    """Student's t that leaves 2.5% in each tail. With t = sqrt(v) tan(x), x has density cos(x)^(v - 1)."""
    angles = np.linspace(0, min(np.pi / 2, 12 / np.sqrt(as_count("degrees", degrees))), 4001)
    density = np.cos(angles) ** (degrees - 1)
    mass = np.concatenate([[0.0], np.cumsum(density[1:] + density[:-1])])
    return float(np.sqrt(degrees) * np.tan(np.interp(0.95 * mass[-1], mass, angles)))


def wilson_95(share: float, n: int) -> tuple[float, float]:
    """Wilson's interval for a share of `n`, which keeps a width at 0 and at 1."""
    weight = NORMAL_95**2 / n
    centre, reach = share + weight / 2, np.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return float((centre - reach) / (1 + weight)), float((centre + reach) / (1 + weight))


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


def central_95(values: Floats) -> list[float] | None:
    values = values[~np.isnan(values)]
    return np.percentile(values, [2.5, 97.5]).tolist() if len(values) else None


def _generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(as_count("seed", seed, least=0))
