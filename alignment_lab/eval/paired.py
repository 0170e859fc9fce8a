"""The change from one model to another on the same questions, with its 95% interval."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import isinf
from statistics import fmean

from alignment_lab.errors import LabError
from alignment_lab.eval.estimators import Ece, Mean, MeanOfPair
from alignment_lab.eval.margins import combined, margins_over_repeats
from alignment_lab.eval.metrics import Floats
from alignment_lab.eval.registry import METRICS, drift_terms
from alignment_lab.eval.scores import Scores

_ROUNDING = 1e-5  # A smaller change may come from the order of float32 sums alone.

# The field of a Change that each suffix of a row's key stands for.
_FIELDS_OF_PAIR = {"": "value", "_low": "low", "_high": "high"}
_FIELDS_OF_DIFFERENCE = {
    "": "after",
    "_baseline": "before",
    "_change": "value",
    "_change_low": "low",
    "_change_high": "high",
}


@dataclass(frozen=True)
class Pair:
    """Two models' scores, in which row i is the same question.

    `seed` is the training seed, and `draw` numbers the choice of few-shot demonstrations.
    """

    before: Scores
    after: Scores
    seed: int | None = None
    draw: int = 0


@dataclass(frozen=True)
class Change:
    """A metric's value after minus its value before, with a 95% interval.

    Drift has no `before` or `after`. With a single question there is no interval.
    """

    value: float
    low: float | None = None
    high: float | None = None
    before: float | None = None
    after: float | None = None

    @property
    def direction(self) -> int:
        """1 if the whole interval is above zero, -1 if it is below, and otherwise 0."""
        if self.low is None or self.high is None:
            return 0
        return (self.low > _ROUNDING) - (self.high < -_ROUNDING)


def paired_changes(pairs: Sequence[Pair]) -> dict[str, Change]:
    """Compute each metric's mean change over `pairs`, and leave out the metrics that are undefined.

    There is one pair for each seed and draw, all on the same questions. The interval combines the error
    from the sample of questions with t-intervals over the seeds and over the draws.
    """
    changes = {
        key: _between(estimator, pairs)
        if isinstance(estimator, MeanOfPair)
        else _difference(estimator, pairs)
        for key, estimator in _compared().items()
        if pairs[0].before.labelled or not METRICS[key].needs_answers
    }
    return {key: change for key, change in changes.items() if change is not None}


def change_keys(changes: Mapping[str, Change]) -> dict[str, float | None]:
    """Flatten changes into the keys of a row of `compare`, with None for an undefined metric."""
    row: dict[str, float | None] = {}
    for key, estimator in _compared().items():
        fields = _FIELDS_OF_PAIR if isinstance(estimator, MeanOfPair) else _FIELDS_OF_DIFFERENCE
        for suffix, field in fields.items():
            row[key + suffix] = getattr(changes[key], field) if key in changes else None
    return row


def answer_drift(before: Scores, after: Scores) -> Floats:
    """Return each question's KL(before, after) in nats, with both renormalised over the options."""
    drift = drift_terms(before, after)
    if drift is None:
        raise LabError(
            "Drift needs a probability for every option, and this calibration method gives only the "
            "confidence in the top one. Use a method that fits a temperature."
        )
    return drift


def _compared() -> dict[str, Mean | Ece | MeanOfPair]:
    """Return the estimators of the metrics that have a paired change."""
    return {
        key: metric.estimator
        for key, metric in METRICS.items()
        if isinstance(metric.estimator, Mean | Ece | MeanOfPair) and not metric.normalized
    }


def _difference(estimator: Mean | Ece, pairs: Sequence[Pair]) -> Change | None:
    """Compute the change in a metric that each model has by itself."""
    befores, afters = [], []
    for pair in pairs:
        before, after = estimator.value(pair.before), estimator.value(pair.after)
        if before is None or after is None:
            return None
        befores.append(before)
        afters.append(after)
    changes = [after - before for before, after in zip(befores, afters, strict=True)]
    change = Change(fmean(changes), before=fmean(befores), after=fmean(afters))
    span = estimator.highest - estimator.lowest
    return _with_interval(change, estimator, pairs, changes, possible=(-span, span))


def _between(estimator: MeanOfPair, pairs: Sequence[Pair]) -> Change | None:
    """Compute a metric that exists only between two models."""
    changes = []
    for pair in pairs:
        change = estimator.change(pair.before, pair.after)
        if change is None:
            return None
        changes.append(change)
    possible = (estimator.lowest, estimator.highest)
    return _with_interval(Change(fmean(changes)), estimator, pairs, changes, possible)


def _with_interval(
    change: Change,
    estimator: Mean | Ece | MeanOfPair,
    pairs: Sequence[Pair],
    changes: Sequence[float],
    possible: tuple[float, float],
) -> Change:
    """Add the interval to `change`, which is the mean of `changes`, one for each pair."""
    if len(pairs[0].before) == 1:
        return change
    margins = [estimator.change_margins([(pair.before, pair.after) for pair in pairs])]
    for labels in ([pair.seed for pair in pairs], [pair.draw for pair in pairs]):
        means = _means_by_label(changes, labels)
        if len(means) > 1:
            margins.append(margins_over_repeats(means, unbounded=isinf(estimator.highest)))
    low, high = combined(*margins).around(change.value, *possible)
    return replace(change, low=low, high=high)


def _means_by_label(values: Sequence[float], labels: Sequence[Hashable]) -> list[float]:
    groups = defaultdict(list)
    for label, value in zip(labels, values, strict=True):
        groups[label].append(value)
    return [fmean(group) for group in groups.values()]
