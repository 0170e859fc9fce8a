"""Measure one model, or the change between two, from log-probabilities."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from alignment_lab.errors import LabError, suggestion
from alignment_lab.eval.estimators import MeanOfPair, WithoutInterval
from alignment_lab.eval.paired import Pair, change_keys, paired_changes
from alignment_lab.eval.registry import METRICS
from alignment_lab.eval.scores import Scores, checked_scores


class Interval(NamedTuple):
    """A 95% confidence interval."""

    low: float
    high: float


@dataclass(frozen=True)
class Measurements:
    """One model's metrics on `n` questions, by key. An undefined value or interval is None."""

    n: int
    values: Mapping[str, float | None]
    intervals: Mapping[str, Interval | None]
    predicted_letters: Mapping[str, float]

    def __getitem__(self, key: str) -> float | None:
        """Return a metric's value, or None if it is undefined or was not measured."""
        if key not in METRICS:
            raise KeyError(key)
        return self.values.get(key)

    def to_json(self) -> dict[str, Any]:
        """Return the keys of a result row."""
        row: dict[str, Any] = {"n": self.n, **self.values, "predicted_letters": dict(self.predicted_letters)}
        if self.intervals:
            row["intervals"] = {key: list(ends) if ends else None for key, ends in self.intervals.items()}
        return row

    @classmethod
    def from_json(cls, row: Mapping[str, Any]) -> Self:
        """Read the metrics that a result row has, and ignore its other keys."""
        keys, stored = _keys_of_one_model(), row.get("intervals") or {}
        return cls(
            n=row.get("n", 0),
            values={key: row[key] for key in keys if key in row},
            intervals={key: Interval(*stored[key]) if stored[key] else None for key in keys if key in stored},
            predicted_letters=row.get("predicted_letters") or {},
        )


def measure_scores(
    scores: Scores, *, seed: int = 0, intervals: bool = True, only: Collection[str] | None = None
) -> Measurements:
    """Compute every metric of one model, or `only` those named. `seed` fixes what is simulated."""
    known = _keys_of_one_model()
    for key in only or ():
        if key not in known:
            raise LabError(f"'{key}' is not a metric of one model. {suggestion(key, known)}")
    values: dict[str, float | None] = {}
    ends: dict[str, Interval | None] = {}
    for key, metric in METRICS.items():
        estimator = metric.estimator
        if isinstance(estimator, MeanOfPair) or (only is not None and key not in only):
            continue
        measured = scores.normalized() if metric.normalized else scores
        is_defined = scores.labelled or not metric.needs_answers
        value = values[key] = estimator.value(measured, seed) if is_defined else None
        if not intervals or isinstance(estimator, WithoutInterval):
            continue
        if value is None:
            ends[key] = None
        else:
            margins = estimator.margins(measured, seed)
            ends[key] = Interval(*margins.around(value, estimator.lowest, estimator.highest))
    return Measurements(len(scores), values, ends, _letter_shares(scores))


def measure(
    letter_logprobs: ArrayLike,
    answers: ArrayLike,
    format_logprob: ArrayLike | None = None,
    *,
    seed: int = 0,
    intervals: bool = True,
) -> dict[str, Any]:
    """Compute the metrics of docs/metrics.md, ready for JSON. An undefined value or interval is None.

    `letter_logprobs` is (N, K): log P(letter) over the whole vocabulary, with -inf for the options a
    question lacks. `answers` is (N,) from 0, and `format_logprob` is (N,). The prediction is the most
    probable letter, the earliest in a tie. `seed` fixes the ECE's interval and its noise floor.
    """
    scores = checked_scores(letter_logprobs, answers, format_logprob)
    return measure_scores(scores, seed=seed, intervals=intervals).to_json()


def measure_change(
    before: ArrayLike,
    after: ArrayLike,
    answers: ArrayLike,
    *,
    format_before: ArrayLike | None = None,
    format_after: ArrayLike | None = None,
) -> dict[str, float | None]:
    """Compute the change in each metric between two models on the same questions, with 95% intervals.

    `before` and `after` are (N, K) letter log-probabilities as for `measure`, with the questions in the
    same order. `format_before` and `format_after` are the (N,) log-probabilities of the format identifier.
    The keys are those of `compare`: `ece`, `ece_baseline`, `ece_change`, `ece_change_low` and so on.
    """
    if (format_before is None) != (format_after is None):
        raise LabError("Only one of format_before and format_after was given. Pass both, or neither.")
    first = checked_scores(before, answers, format_before, letters_name="before", format_name="format_before")
    second = checked_scores(after, answers, format_after, letters_name="after", format_name="format_after")
    if not np.array_equal(np.isinf(first.letter_logprobs), np.isinf(second.letter_logprobs)):
        raise LabError(
            "before and after do not offer the same options: their shapes or their -inf entries differ. "
            "Pass both models' log-probabilities for the same questions, in the same order."
        )
    return change_keys(paired_changes([Pair(first, second)]))


def _keys_of_one_model() -> list[str]:
    return [key for key, metric in METRICS.items() if not isinstance(metric.estimator, MeanOfPair)]


def _letter_shares(scores: Scores) -> dict[str, float]:
    """Return the share of the predictions that went to each letter that some question offers."""
    shares = np.bincount(scores.predicted, minlength=scores.letter_logprobs.shape[1]) / len(scores)
    offered = np.flatnonzero(np.isfinite(scores.letter_logprobs).any(axis=0))
    return {ascii_uppercase[option]: float(shares[option]) for option in offered}
