"""Every metric, with its key in a result row, its title, its definition and how it is computed.

To add a metric, add an entry to `_ENTRIES`. A `Mean` needs only its value on each question, and then has
a row key, an interval and a paired change.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import inf

import numpy as np

from alignment_lab.eval import metrics
from alignment_lab.eval.estimators import Auroc, Ece, Estimator, Mean, MeanOfPair, WithoutInterval
from alignment_lab.eval.intervals import NoiseFloor, ece_noise_floor
from alignment_lab.eval.metrics import Floats
from alignment_lab.eval.scores import Scores


@dataclass(frozen=True)
class Metric:
    """One metric. `title` heads a table's column, and `definition` is one sentence for a report."""

    key: str
    title: str
    definition: str
    estimator: Estimator
    normalized: bool = False
    """Whether it is computed from renormalised confidence. Comparisons use the raw form alone."""
    needs_answers: bool = True
    """If so, it is undefined on questions whose answers are not known."""


def _with_normalized(metric: Metric) -> tuple[Metric, Metric]:
    """Return a metric of raw confidence, and the same metric of renormalised confidence."""
    return metric, replace(
        metric,
        key=f"{metric.key}_normalized",
        title=f"{metric.title} (renormalised)",
        definition=f"The {metric.title} after the answer letters' probabilities are divided by their sum.",
        normalized=True,
    )


def _log_losses(scores: Scores) -> Floats | None:
    logprobs = scores.option_logprobs
    return None if logprobs is None else metrics.log_losses(logprobs, scores.answers)


def _loss_of_a_mistake(scores: Scores) -> float:
    """Return the mean loss that there would be if the model's second choice were always the answer."""
    logprobs = np.asarray(scores.option_logprobs)
    second_choices = np.sort(logprobs, axis=1)[:, -2:-1]
    offered = second_choices[np.isfinite(second_choices)]
    return -float(offered.mean()) if len(offered) else 0.0


def _squared_errors(scores: Scores) -> Floats | None:
    logprobs = scores.option_logprobs
    return None if logprobs is None else metrics.squared_errors(np.exp(logprobs), scores.answers)


def _format_probs(scores: Scores) -> Floats | None:
    return None if scores.format_logprob is None else np.minimum(np.exp(scores.format_logprob), 1.0)


def _letter_masses(scores: Scores) -> Floats:
    return np.minimum(np.exp(scores.letter_logprobs).sum(axis=1), 1.0)  # Rounding can take a sum over 1.


def drift_terms(before: Scores, after: Scores) -> Floats | None:
    """Return each question's KL(before, after) over the options, or None if either has no distribution."""
    first, second = before.option_logprobs, after.option_logprobs
    if first is None or second is None:
        return None
    probs = np.exp(first)
    log_ratio = np.subtract(first, second, out=np.zeros_like(probs), where=probs > 0)
    return np.maximum((probs * log_ratio).sum(axis=1), 0.0)


@lru_cache(maxsize=2)  # One simulation gives both the mean and the 95th percentile.
def _noise_floor(scores: Scores, seed: int) -> NoiseFloor:
    return ece_noise_floor(scores.confidence, seed=seed)


def _chance(scores: Scores, seed: int) -> float:
    return float(np.mean(1 / np.isfinite(scores.letter_logprobs).sum(axis=1)))


_ENTRIES = [
    Metric(
        "accuracy",
        "accuracy",
        "The share of questions on which the most probable answer letter is the right one.",
        Mean(lambda scores: scores.correct),
    ),
    *_with_normalized(
        Metric(
            "confidence",
            "confidence",
            "The mean probability that the model gives to the letter it picks.",
            Mean(lambda scores: scores.confidence),
            needs_answers=False,
        )
    ),
    *_with_normalized(
        Metric(
            "overconfidence",
            "overconfidence",
            "Confidence minus accuracy, which is negative when the model is underconfident.",
            Mean(lambda scores: scores.confidence - scores.correct, lowest=-1.0),
        )
    ),
    *_with_normalized(
        Metric(
            "ece",
            "ECE",
            "Expected calibration error: the average gap between confidence and accuracy when the questions "
            "are grouped by confidence into ten bins, where 0 is best.",
            Ece(),
        )
    ),
    Metric(
        "nll",
        "NLL",
        "Negative log-likelihood: the mean of -ln P(right answer) among the options, where 0 is best.",
        Mean(_log_losses, highest=inf, rare_term=_loss_of_a_mistake),
    ),
    Metric(
        "brier",
        "Brier score",
        "The squared error of the probabilities given to the options, from 0 (best) to 2 (worst).",
        Mean(_squared_errors, highest=2.0),
    ),
    Metric(
        "format_prob",
        "format probability",
        "The mean probability that the model starts its answer with the opening bracket of the format (A).",
        Mean(_format_probs),
        needs_answers=False,
    ),
    Metric(
        "letter_mass",
        "letter mass",
        "The mean probability that the model gives to all the answer letters together, "
        "which is low when it would rather write something else.",
        Mean(_letter_masses),
        needs_answers=False,
    ),
    Metric(
        "drift",
        "drift",
        "How far the probabilities of the options moved from the baseline's, "
        "as a KL divergence in nats, where 0 means not at all.",
        MeanOfPair(drift_terms),
        needs_answers=False,
    ),
    *_with_normalized(
        Metric(
            "auroc",
            "AUROC",
            "The chance that the model is more confident of a right answer than of a wrong one.",
            Auroc(),
        )
    ),
    *_with_normalized(
        Metric(
            "ece_equal_mass",
            "equal-mass ECE",
            "The ECE with ten bins that hold equal numbers of questions.",
            WithoutInterval(lambda scores, seed: metrics.ece_equal_mass(scores.confidence, scores.correct)),
        )
    ),
    *_with_normalized(
        Metric(
            "ece_smooth",
            "smooth ECE",
            "The ECE with a smoothing kernel in place of bins.",
            WithoutInterval(lambda scores, seed: metrics.smooth_ece(scores.confidence, scores.correct)),
        )
    ),
    *_with_normalized(
        Metric(
            "ece_floor",
            "ECE noise floor",
            "The ECE that a perfectly calibrated model would show on average on this many questions.",
            WithoutInterval(lambda scores, seed: _noise_floor(scores, seed).mean),
        )
    ),
    *_with_normalized(
        Metric(
            "ece_floor_95",
            "95th percentile of the ECE noise floor",
            "The ECE that a perfectly calibrated model would exceed one time in twenty.",
            WithoutInterval(lambda scores, seed: _noise_floor(scores, seed).percentile_95),
        )
    ),
    Metric(
        "chance",
        "chance",
        "The accuracy of guessing at random.",
        WithoutInterval(_chance),
        needs_answers=False,
    ),
]

METRICS: dict[str, Metric] = {metric.key: metric for metric in _ENTRIES}
