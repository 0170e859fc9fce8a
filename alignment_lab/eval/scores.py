"""What the metrics are computed from: one model's log-probabilities for N questions of K options."""

from dataclasses import dataclass, replace
from functools import cached_property
from string import ascii_uppercase

import numpy as np
from numpy.typing import ArrayLike

from alignment_lab.errors import LabError
from alignment_lab.eval import metrics
from alignment_lab.eval.metrics import Floats, Indices

_NOT_LOGPROBS = "Pass natural log-probabilities, not probabilities or logits."


@dataclass(frozen=True)
class Calibrated:
    """A calibrator's output: the (N,) confidence in each prediction, and (N, K) log-probabilities.

    `logprobs` is None if the method gives only the confidence. NLL, Brier and drift are then undefined.
    """

    confidence: Floats
    logprobs: Floats | None

    def take(self, index: Indices, options: int) -> "Calibrated":
        """Select some questions, and the first `options` columns."""
        logprobs = None if self.logprobs is None else self.logprobs[index, :options]
        return Calibrated(self.confidence[index], logprobs)


@dataclass(frozen=True, eq=False)
class Scores:
    """One model's raw log-probabilities, the right answers, and a calibrator's output if there is one.

    `letter_logprobs` is (N, K), with -inf for the options that a question lacks. Calibration changes the
    confidence and the distribution over options. Predictions, letter mass and format probability stay
    the model's own.
    """

    letter_logprobs: Floats
    answers: Indices
    format_logprob: Floats | None = None
    calibrated: Calibrated | None = None

    def __len__(self) -> int:
        return len(self.answers)

    @property
    def labelled(self) -> bool:
        """Whether the right answers are known. Where they are not, each is -1."""
        return bool((self.answers >= 0).all())

    def take(self, index: Indices) -> "Scores":
        """Select some questions, and drop the columns of padding that none of them needs."""
        letters = self.letter_logprobs[index]
        options = 1 + int(np.flatnonzero(np.isfinite(letters).any(axis=0)).max(initial=0))
        return Scores(
            letters[:, :options],
            self.answers[index],
            None if self.format_logprob is None else self.format_logprob[index],
            None if self.calibrated is None else self.calibrated.take(index, options),
        )

    @cached_property
    def predicted(self) -> Indices:
        """The most probable option of each question, the earliest in a tie."""
        return self.letter_logprobs.argmax(axis=1)

    @cached_property
    def correct(self) -> Floats:
        """1 for each right prediction and 0 for each wrong one."""
        return (self.predicted == self.answers).astype(np.float64)

    @cached_property
    def confidence(self) -> Floats:
        """The calibrated confidence if there is one, and otherwise the predicted letter's raw probability."""
        if self.calibrated is not None:
            return self.calibrated.confidence
        return np.exp(np.minimum(self.letter_logprobs.max(axis=1), 0.0))

    @property
    def normalized_confidence(self) -> Floats:
        """The confidence after the letters' probabilities are divided by their sum."""
        return self.normalized().confidence

    @property
    def option_logprobs(self) -> Floats | None:
        """The (N, K) log-probabilities over the options alone, or None if the calibrator gives none."""
        return (self.calibrated or self._renormalized).logprobs

    def normalized(self) -> "Scores":
        """Return these scores with renormalised confidence, for the `_normalized` metrics."""
        return self if self.calibrated is not None else self._with_renormalized_confidence

    @cached_property
    def _with_renormalized_confidence(self) -> "Scores":
        return replace(self, calibrated=self._renormalized)

    @cached_property
    def _renormalized(self) -> Calibrated:
        probs, logprobs = renormalize(self.letter_logprobs)
        return Calibrated(probs.max(axis=1), logprobs)


def renormalize(logprobs: Floats) -> tuple[Floats, Floats]:
    """Return probabilities and log-probabilities that sum to 1 over each row, even if exp(logprobs) is 0."""
    shifted = logprobs - logprobs.max(axis=1, keepdims=True)
    odds = np.exp(shifted)
    totals = odds.sum(axis=1, keepdims=True)
    # Dividing keeps K equal letters at exactly 1/K, which is a bin's edge for K = 2, 5 and 10.
    return odds / totals, shifted - np.log(totals)


def checked_scores(
    letter_logprobs: ArrayLike,
    answers: ArrayLike,
    format_logprob: ArrayLike | None = None,
    *,
    letters_name: str = "letter_logprobs",
    format_name: str = "format_logprob",
) -> Scores:
    """Check a user's arrays and make `Scores` of them. Errors call the arrays by the names given."""
    letters = metrics.as_array(letters_name, letter_logprobs, ndim=2)
    if letters.shape[1] > len(ascii_uppercase):
        raise LabError(
            f"{letters_name} has {letters.shape[1]} columns, and the letters end at Z. "
            "Pass one row a question and one column an option."
        )
    metrics.refuse(letters_name, letters, np.isposinf(letters), _NOT_LOGPROBS)
    answers = metrics.as_answers(answers, letters.shape)
    lacking = np.flatnonzero(np.isinf(metrics.log_losses(letters, answers)))
    if len(lacking):
        raise LabError(
            f"answers[{lacking[0]}] is {answers[lacking[0]]}, but that option's log-probability is -inf, "
            "which marks an option the question lacks. Number the options from 0."
        )
    _refuse_probability_over_one(letters_name, letters)
    if format_logprob is None:
        return Scores(letters, answers)
    format_logprob = metrics.as_array(format_name, format_logprob, ndim=1)
    metrics.require_length(format_name, format_logprob, len(answers))
    _refuse_probability_over_one(format_name, format_logprob[:, None])
    return Scores(letters, answers, format_logprob)


def _refuse_probability_over_one(name: str, logprobs: Floats) -> None:
    with np.errstate(over="ignore"):
        totals = np.exp(logprobs).sum(axis=1)
    metrics.refuse(f"The probability in {name}", totals, totals > 1 + metrics.SUM_TOLERANCE, _NOT_LOGPROBS)
