"""The methods, for N questions of K options.

`logits` is (N, K), with -inf for options that a question lacks. A constant added to a row changes
nothing, so raw log-probabilities of the letters serve as well as logits.
"""

from typing import Literal, Self, get_args

import numpy as np
from numpy.typing import ArrayLike
from pydantic import PositiveFloat, model_validator

from alignment_lab.config.schema import Config
from alignment_lab.errors import LabError, suggestion
from alignment_lab.eval.measures import renormalize
from alignment_lab.eval.metrics import Floats, as_answers, as_array, refuse

Method = Literal["none", "temperature", "constant", "kde", "base-kl", "daca"]
METHODS: tuple[Method, ...] = get_args(Method)
FROM_LABELS = ("temperature", "kde")
FROM_BASE = ("base-kl", "daca")

CONSTANT_TEMPERATURE = 2.5  # Kadavath et al., 2022
BANDWIDTH = 0.1
COLDEST, HOTTEST = 0.05, 100.0
_BISECTIONS = 40
_KERNELS_AT_ONCE = 2**18


class Temperature(Config):
    """Divides the letters' logits. It keeps their order, so it never changes a prediction."""

    temperature: PositiveFloat
    caution: str | None = None
    """Why the fit should not be trusted, if so."""

    def logprobs(self, logits: ArrayLike) -> Floats:
        return renormalize(_as_logits("logits", logits) / self.temperature)[1]

    def probs(self, logits: ArrayLike) -> Floats:
        return renormalize(_as_logits("logits", logits) / self.temperature)[0]

    def confidence(self, logits: ArrayLike) -> Floats:
        return self.probs(logits).max(axis=1)


class Kde(Config):
    """Bayes' rule on kernel densities: near a confidence, the share of the examples that were right.

    It maps the top confidence alone, and gives no distribution. If all examples were right it gives 1
    everywhere, and if none was, 0.
    """

    right: list[float]
    wrong: list[float]
    bandwidth: PositiveFloat = BANDWIDTH
    caution: str | None = None

    @model_validator(mode="after")
    def _has_examples(self) -> Self:
        if not self.right + self.wrong:
            raise ValueError("right and wrong are both empty. Fit it again.")
        return self

    def confidence(self, logits: ArrayLike) -> Floats:
        before = renormalize(_as_logits("logits", logits))[0].max(axis=1)
        examples = np.array(self.right + self.wrong)
        step = max(1, _KERNELS_AT_ONCE // len(examples))
        shares = []
        for chunk in np.split(before, range(step, len(before), step)):
            exponents = -0.5 * np.square((chunk[:, None] - examples) / self.bandwidth)
            # Relative to the nearest example, so that the mass does not underflow far from all of them.
            kernels = np.exp(exponents - exponents.max(axis=1, keepdims=True))
            right, wrong = (part.sum(axis=1) for part in np.split(kernels, [len(self.right)], axis=1))
            shares.append(right / (right + wrong))
        return np.concatenate(shares)


Fit = Temperature | Kde


def fit(
    method: str,
    logits: ArrayLike | None = None,
    *,
    answers: ArrayLike | None = None,
    base_logits: ArrayLike | None = None,
) -> Fit:
    """Fit one of `METHODS` to the aligned model's `logits`.

    `temperature` and `kde` need the (N,) `answers`, from 0. `base-kl` and `daca` need the pre-trained
    model's (N, K) `base_logits` for the same questions and options. `none` and `constant` need nothing.
    """
    if method not in METHODS:
        raise LabError(f"'{method}' is not a calibration method. {suggestion(method, METHODS)}")
    if method in ("none", "constant"):
        return Temperature(temperature=1.0 if method == "none" else CONSTANT_TEMPERATURE)
    needed, teacher = ("answers", answers) if method in FROM_LABELS else ("base_logits", base_logits)
    if logits is None or teacher is None:
        raise LabError(f"{method} is fitted to logits and {needed}. Pass both.")
    aligned = _as_logits("logits", logits)
    if method in FROM_BASE:
        return _match_base(aligned, _as_logits("base_logits", teacher), agreeing_only=method == "daca")
    is_answer = np.arange(aligned.shape[1]) == as_answers(teacher, aligned.shape)[:, None]
    refuse(
        "logits", aligned, is_answer & np.isinf(aligned), "That option is the answer. Number answers from 0."
    )
    return (
        _least_cross_entropy(aligned, is_answer.astype(float))
        if method == "temperature"
        else _kde(aligned, is_answer)
    )


def _match_base(aligned: Floats, base: Floats, agreeing_only: bool) -> Temperature:
    """KL(base, aligned at T) is the cross-entropy, less a term that does not depend on T."""
    if base.shape != aligned.shape or (np.isinf(base) != np.isinf(aligned)).any():
        raise LabError("logits and base_logits differ in their questions or options. Pass the same to both.")
    used = base.argmax(axis=1) == aligned.argmax(axis=1) if agreeing_only else np.ones(len(base), dtype=bool)
    if not used.any():
        return Temperature(temperature=1.0, caution="the two models agree on no example, so T is left at 1")
    return _least_cross_entropy(aligned[used], renormalize(base[used])[0])


def _least_cross_entropy(logits: Floats, targets: Floats) -> Temperature:
    """The loss is convex in 1/T, with slope E_model[logit] - E_target[logit]: bisect for its zero."""
    centred = logits - logits.max(axis=1, keepdims=True)
    finite = np.where(np.isfinite(centred), centred, 0.0)

    def too_sharp(temperature: float) -> float:
        return float(((renormalize(centred / temperature)[0] - targets) * finite).sum())

    if not finite.any():
        return Temperature(temperature=1.0, caution="the model rates all options alike, so T is left at 1")
    if too_sharp(COLDEST) <= 0:
        return Temperature(temperature=COLDEST, caution=f"T hit its lower bound of {COLDEST:g}")
    if too_sharp(HOTTEST) >= 0:
        return Temperature(temperature=HOTTEST, caution=f"T hit its upper bound of {HOTTEST:g}")
    low, high = COLDEST, HOTTEST
    for _ in range(_BISECTIONS):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if too_sharp(middle) > 0 else (low, middle)
    return Temperature(temperature=middle)


def _kde(logits: Floats, is_answer: np.ndarray) -> Kde:
    confidence = renormalize(logits)[0].max(axis=1)
    correct = is_answer[np.arange(len(logits)), logits.argmax(axis=1)]
    caution = None
    if correct.all() or not correct.any():
        verdict, always = ("right", 1) if correct[0] else ("wrong", 0)
        caution = f"every example was {verdict}, so confidence is always {always}"
    return Kde(right=confidence[correct].tolist(), wrong=confidence[~correct].tolist(), caution=caution)


def _as_logits(name: str, values: ArrayLike) -> Floats:
    logits = as_array(name, values, ndim=2)
    largest = logits.max(axis=1)
    refuse(
        f"The largest of {name}", largest, np.isinf(largest), "Each question needs a finite largest logit."
    )
    return logits
