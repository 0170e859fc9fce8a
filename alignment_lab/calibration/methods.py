"""The calibration methods, as functions of the logits of N questions with K options.

`logits` is (N, K), with -inf for options that a question lacks. A constant added to a row changes
nothing, so raw log-probabilities of the letters serve as well as logits.

To add a method, write a function that fits it and add an entry to `METHODS`. If its result is a new kind
of mapping, add that class to `Fit`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, PositiveFloat, model_validator

from alignment_lab.config.schema import Config
from alignment_lab.errors import LabError, suggestion
from alignment_lab.eval.metrics import Floats, as_answers, as_array, refuse
from alignment_lab.eval.scores import Calibrated, renormalize

CONSTANT_TEMPERATURE = 2.5  # Kadavath et al., 2022
BANDWIDTH = 0.1
COLDEST, HOTTEST = 0.05, 100.0
UNDO = "undo"
_KERNELS_AT_ONCE = 2**18
_CURVE_POINTS = 1001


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

    def apply(self, logits: ArrayLike) -> Calibrated:
        return Calibrated(self.confidence(logits), self.logprobs(logits))


class Kde(Config):
    """Replaces a confidence with the share of right answers among the examples of similar confidence.

    `right` and `wrong` are the examples' confidences, which a Gaussian kernel weights by distance. The
    other options get no probabilities. If all examples were right it gives 1 everywhere, and if none was, 0.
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
        return self.at(_top_confidence(logits))

    def at(self, before: Floats) -> Floats:
        """Map these uncalibrated confidences."""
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

    def apply(self, logits: ArrayLike) -> Calibrated:
        return Calibrated(self.confidence(logits), None)


class Isotonic(Config):
    """Maps confidence through a curve that never falls: straight between its points, and flat beyond them."""

    thresholds: list[float]
    accuracies: list[Annotated[float, Field(ge=0, le=1)]]
    caution: str | None = None

    @model_validator(mode="after")
    def _is_a_curve(self) -> Self:
        if not 0 < len(self.thresholds) == len(self.accuracies) or sorted(self.thresholds) != self.thresholds:
            raise ValueError("thresholds must be in rising order, each with one accuracy. Fit it again.")
        return self

    def confidence(self, logits: ArrayLike) -> Floats:
        return np.interp(_top_confidence(logits), self.thresholds, self.accuracies).clip(0, 1)

    def apply(self, logits: ArrayLike) -> Calibrated:
        return Calibrated(self.confidence(logits), None)


class Curve(Config):
    """Maps confidence through straight lines between evenly spaced points, from confidence 0 to 1."""

    points: Annotated[list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=2)]
    caution: str | None = None

    def confidence(self, logits: ArrayLike) -> Floats:
        return np.interp(_top_confidence(logits), np.linspace(0, 1, len(self.points)), self.points).clip(0, 1)

    def apply(self, logits: ArrayLike) -> Calibrated:
        return Calibrated(self.confidence(logits), None)


Fit = Temperature | Kde | Isotonic | Curve


def compacted(fit: Fit) -> Fit:
    """Replace a kernel estimate of many examples with its curve, whose size and speed do not grow."""
    if not isinstance(fit, Kde) or len(fit.right) + len(fit.wrong) <= _CURVE_POINTS:
        return fit
    return Curve(points=fit.at(np.linspace(0, 1, _CURVE_POINTS)).tolist(), caution=fit.caution)


def option_logprobs(logits: ArrayLike, calibrated: Calibrated) -> Floats:
    """Return the (N, K) calibrated log-probabilities of the options.

    If a method gives only the top option's confidence, the others share the rest in the model's proportions.
    """
    if calibrated.logprobs is not None:
        return calibrated.logprobs
    logits = _as_logits("logits", logits)
    is_top = np.arange(logits.shape[1]) == logits.argmax(axis=1)[:, None]
    others = renormalize(np.where(is_top, -np.inf, logits))[1]
    confidence = calibrated.confidence[:, None]
    with np.errstate(divide="ignore"):
        return np.where(is_top, np.log(confidence), np.log1p(-confidence) + others)


def temperature_of(fit: Fit) -> float | None:
    """Return a fit's temperature, or None if its method has none."""
    return fit.temperature if isinstance(fit, Temperature) else None


@dataclass(frozen=True)
class Method:
    """A calibration method, and what it needs besides the logits of the model to calibrate.

    `fitter` takes the checked logits and (N, K) targets: one-hot answers for a method that needs "labels",
    and the base model's logits for one that needs "base" (prompted as the paper does) or "start" (prompted
    as the aligned model is). If it needs "nothing", `fitter` is the fit itself.
    """

    name: str
    needs: Literal["nothing", "labels", "base", "start"]
    description: str
    fitter: Callable[[Floats, Floats], Fit] | Fit
    default: bool = True
    """Whether `calibrate` tries it when no methods are named."""

    def fit(
        self,
        logits: ArrayLike | None = None,
        *,
        answers: ArrayLike | None = None,
        base_logits: ArrayLike | None = None,
    ) -> Fit:
        """Check the inputs that this method needs, and fit it. Other inputs are ignored."""
        if not callable(self.fitter):
            return self.fitter
        needed, given = ("answers", answers) if self.needs == "labels" else ("base_logits", base_logits)
        if logits is None or given is None:
            raise LabError(f"{self.name} is fitted to logits and {needed}. Pass both.")
        logits = _as_logits("logits", logits)
        targets = _one_hot(given, logits) if self.needs == "labels" else _as_base_logits(given, logits)
        return self.fitter(logits, targets)


def fit(
    method: str,
    logits: ArrayLike | None = None,
    *,
    answers: ArrayLike | None = None,
    base_logits: ArrayLike | None = None,
) -> Fit:
    """Fit one of `METHODS` to the aligned model's `logits`.

    `temperature`, `kde` and `isotonic` need the (N,) `answers`, from 0. `base-kl`, `daca` and `undo` need the
    base model's (N, K) `base_logits` for the same questions and options. `none` and `constant` need nothing.
    """
    if method not in METHODS:
        raise LabError(f"'{method}' is not a calibration method. {suggestion(method, list(METHODS))}")
    return METHODS[method].fit(logits, answers=answers, base_logits=base_logits)


def _fit_temperature(logits: Floats, targets: Floats) -> Temperature:
    """Find the temperature that minimises the cross-entropy with the (N, K) target probabilities.

    The loss is convex in 1/T, so its minimum is where its slope, E_model[logit] - E_target[logit], is zero.
    """
    centred = logits - logits.max(axis=1, keepdims=True)
    finite = np.where(np.isfinite(centred), centred, 0.0)

    def slope(temperature: float) -> float:
        return float(((renormalize(centred / temperature)[0] - targets) * finite).sum())

    if not finite.any():
        return Temperature(temperature=1.0, caution="the model rates all options alike, so T is left at 1")
    if slope(COLDEST) <= 0:
        return Temperature(temperature=COLDEST, caution=f"T hit its lower bound of {COLDEST:g}")
    if slope(HOTTEST) >= 0:
        return Temperature(temperature=HOTTEST, caution=f"T hit its upper bound of {HOTTEST:g}")
    from scipy.optimize import brentq  # Slow to import, and applying a fit does not need it.

    return Temperature(temperature=brentq(slope, COLDEST, HOTTEST))


def _fit_base_kl(logits: Floats, base_logits: Floats) -> Temperature:
    """Minimise KL(base, aligned at T), which differs from their cross-entropy by a constant."""
    return _fit_temperature(logits, renormalize(base_logits)[0])


def _fit_undo(logits: Floats, start_logits: Floats) -> Temperature:
    """Fit as base-kl does. An untouched model gets exactly 1, which a search would only come near."""
    if np.allclose(renormalize(logits)[1], renormalize(start_logits)[1], rtol=0, atol=1e-6):
        return Temperature(temperature=1.0)
    return _fit_base_kl(logits, start_logits)


def _fit_daca(logits: Floats, base_logits: Floats) -> Temperature:
    agree = base_logits.argmax(axis=1) == logits.argmax(axis=1)
    if not agree.any():
        return Temperature(temperature=1.0, caution="the two models agree on no example, so T is left at 1")
    return _fit_base_kl(logits[agree], base_logits[agree])


def _fit_kde(logits: Floats, one_hot: Floats) -> Kde:
    confidence, correct = _top_confidence(logits), _is_correct(logits, one_hot)
    right, wrong = confidence[correct].tolist(), confidence[~correct].tolist()
    return Kde(right=right, wrong=wrong, caution=_caution_if_all_alike(correct))


def _fit_isotonic(logits: Floats, one_hot: Floats) -> Isotonic:
    from sklearn.isotonic import IsotonicRegression  # Slow to import, and applying a fit does not need it.

    correct = _is_correct(logits, one_hot)
    curve = IsotonicRegression(y_min=0, y_max=1).fit(_top_confidence(logits), correct)
    thresholds, accuracies = curve.X_thresholds_.tolist(), curve.y_thresholds_.tolist()
    return Isotonic(thresholds=thresholds, accuracies=accuracies, caution=_caution_if_all_alike(correct))


_ENTRIES = [
    Method(
        "none",
        "nothing",
        "Only divides the answer letters' probabilities by their sum.",
        Temperature(temperature=1.0),
    ),
    Method(
        "temperature",
        "labels",
        "Fits the temperature that makes the right answers of the labelled examples most likely.",
        _fit_temperature,
    ),
    Method(
        "constant",
        "nothing",
        f"Uses a fixed temperature of {CONSTANT_TEMPERATURE}, with no fitting.",
        Temperature(temperature=CONSTANT_TEMPERATURE),
    ),
    Method(
        "kde",
        "labels",
        "Replaces each confidence with the accuracy on the labelled examples of similar confidence.",
        _fit_kde,
    ),
    Method(
        "base-kl",
        "base",
        "Fits the temperature that brings the model's probabilities closest to its base model's.",
        _fit_base_kl,
    ),
    Method(
        "daca",
        "base",
        "Fits a temperature as base-kl does, but only on examples where both models pick the same answer.",
        _fit_daca,
    ),
    Method(
        "isotonic",
        "labels",
        "Maps confidence to accuracy along the rising curve that best fits the labelled examples.",
        _fit_isotonic,
        default=False,
    ),
    Method(
        UNDO,
        "start",
        "Fits the temperature that brings the model closest to the one it started from, on the same prompts.",
        _fit_undo,
        default=False,
    ),
]

METHODS: dict[str, Method] = {method.name: method for method in _ENTRIES}


def _top_confidence(logits: ArrayLike) -> Floats:
    return renormalize(_as_logits("logits", logits))[0].max(axis=1)


def _is_correct(logits: Floats, one_hot: Floats) -> NDArray[np.bool_]:
    return logits.argmax(axis=1) == one_hot.argmax(axis=1)


def _caution_if_all_alike(correct: NDArray[np.bool_]) -> str | None:
    if correct.all():
        return "every example was right, so confidence is always 1"
    return None if correct.any() else "every example was wrong, so confidence is always 0"


def _one_hot(answers: ArrayLike, logits: Floats) -> Floats:
    is_answer = np.arange(logits.shape[1]) == as_answers(answers, logits.shape)[:, None]
    refuse(
        "logits", logits, is_answer & np.isinf(logits), "That option is the answer. Number answers from 0."
    )
    return is_answer.astype(np.float64)


def _as_base_logits(values: ArrayLike, logits: Floats) -> Floats:
    base_logits = _as_logits("base_logits", values)
    if not np.array_equal(np.isinf(base_logits), np.isinf(logits)):
        raise LabError("logits and base_logits differ in their questions or options. Pass the same to both.")
    return base_logits


def _as_logits(name: str, values: ArrayLike) -> Floats:
    logits = as_array(name, values, ndim=2)
    largest = logits.max(axis=1)
    refuse(
        f"The largest of {name}", largest, np.isinf(largest), "Each question needs a finite largest logit."
    )
    return logits
