"""From stored predictions to fitted calibrators and their figures. No model is involved."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import stdev
from typing import Any

import numpy as np

from alignment_lab.calibration.calibrator import WHOLE_TASK, Calibrator, Purpose
from alignment_lab.calibration.methods import FROM_BASE, FROM_LABELS, Fit, Method, Temperature, fit
from alignment_lab.calibration.orders import IN_ORDERS, earlier_examples
from alignment_lab.config.schema import Config
from alignment_lab.errors import LabError
from alignment_lab.eval import metrics
from alignment_lab.eval.intervals import central_95, ece_noise_floor, resampled
from alignment_lab.eval.metrics import Floats, Statistic
from alignment_lab.eval.predictions import Predictions
from alignment_lab.eval.summary import Row, identity, point_figures

_OF_THE_MODEL = ("n", "accuracy", "chance", "letter_mass", "format_prob")


class StoredCase(Config):
    """One task and setting of a calibration run. Its files are named from the run directory."""

    meant_for: Purpose
    scored: str
    base_scored: str | None
    labelled: list[str]
    """One for each draw of examples, as are the next three."""
    matched: list[str]
    base_matched: list[str]
    examples: list[dict[str, list[str]]]
    unlabelled: str | None


@dataclass(frozen=True)
class Assessed:
    calibrator: Calibrator
    """That of the first draw, as are the row's figures."""
    row: Row


def assess(case: StoredCase, methods: Sequence[Method], folder: Path) -> list[Assessed]:
    load = cache(lambda name: Predictions.load(folder / name))
    scored = load(case.scored)
    logits, subjects = scored.letter_logprobs, scored.subjects
    correct = (logits.argmax(axis=1) == scored.answers).astype(float)
    calibrators = {method: _calibrators(case, method, load) for method in methods}
    confidences = {
        m: [each.confidence(logits, subjects) for each in drawn] for m, drawn in calibrators.items()
    }
    before = point_figures(scored)
    raw = np.exp(np.minimum(logits.max(axis=1), 0.0))
    intervals = _intervals({method: each[0] for method, each in confidences.items()} | {"raw": raw}, correct)
    common: Row = identity(scored) | {key: before[key] for key in _OF_THE_MODEL} | {"final": True}
    common["base"] = _base_figures(load(case.base_scored)) if case.base_scored else None

    assessed = []
    for method, drawn in calibrators.items():
        row = common | _method_figures(drawn, confidences[method], correct, subjects)
        row["ece_change"] = row["ece"] - before["ece_normalized"]
        own = intervals[method]
        row["intervals"] = own | {f"{key}_normalized": own[key] for key in ("confidence", "ece")}
        if method == "none":  # its plain keys are raw, as in any other row of an untouched model
            row |= {key: before[key] for key in ("confidence", "ece", "ece_floor_95")}
            row["intervals"] |= {key: intervals["raw"][key] for key in ("confidence", "ece")}
        assessed.append(Assessed(drawn[0], row))
    return assessed


def _calibrators(case: StoredCase, method: Method, load: Callable[[str], Predictions]) -> list[Calibrator]:
    """One for each draw of examples, or just one if the method fits nothing."""
    if method not in FROM_LABELS + FROM_BASE:
        return [
            Calibrator(method=method, fits={WHOLE_TASK: fit(method)}, meant_for=case.meant_for, fitted_on={})
        ]
    if not (case.labelled if method in FROM_LABELS else case.base_matched):
        raise LabError(f"This run did not score what {method} needs. Run calibrate again with that method.")
    calibrators = []
    for draw, examples in enumerate(case.examples):
        about: dict[str, Any] = {"draw": draw, "examples": examples}
        if method in FROM_LABELS:
            aligned = load(case.labelled[draw])
            teacher: dict[str, Any] = {"answers": aligned.answers}
            about["shortened"] = _shortened(aligned)
        else:
            aligned, base = load(case.matched[draw]), load(case.base_matched[draw])
            about["shortened"] = _shortened(aligned) or _shortened(base)
            aligned, base = aligned.only(base.ids), base.only(aligned.ids)
            teacher = {"base_logits": base.letter_logprobs}
            about |= {
                "base": base.about["model"],
                "base_weights": base.about["weights"],
                "unlabelled": case.unlabelled,
            }
        fits: dict[str, Fit] = {}
        for subject in examples:
            chosen = (aligned.subjects == subject) | (subject == WHOLE_TASK)
            given = {name: values[chosen] for name, values in teacher.items()}
            fits[subject] = fit(method, aligned.letter_logprobs[chosen], **given)
        about["predictions"] = len(aligned.table)
        calibrators.append(Calibrator(method=method, fits=fits, meant_for=case.meant_for, fitted_on=about))
    return calibrators


def _shortened(predictions: Predictions) -> bool:
    """Whether any prompt was skipped or lost demonstrations."""
    about = predictions.about
    in_orders = about["demonstrations"] == IN_ORDERS
    wanted = [earlier_examples(name) for name in predictions.ids] if in_orders else about["shots"]
    return bool(about["skipped"] or (predictions.table["shots_used"].to_numpy() < wanted).any())


def _method_figures(
    drawn: Sequence[Calibrator], confidences: Sequence[Floats], correct: Floats, subjects: Any
) -> Row:
    draws = [
        {"temperature": _temperature(calibrator), **_calibration(confidence, correct)}
        for calibrator, confidence in zip(drawn, confidences, strict=True)
    ]
    first, confidence = drawn[0], confidences[0]
    row = {"method": first.method, **draws[0], "ece_floor_95": ece_noise_floor(confidence).percentile_95}
    row |= {f"{key}_normalized": row[key] for key in ("confidence", "ece", "ece_floor_95")}
    row["reliability"] = metrics.reliability_bins(confidence, correct).as_lists()
    row["draws"] = draws
    row["spread"] = {
        key: stdev(each[key] for each in draws) if len(draws) > 1 and value is not None else None
        for key, value in draws[0].items()
    }
    row["cautions"] = [
        {"draw": draw, "subject": subject, "caution": each.caution}
        for draw, calibrator in enumerate(drawn)
        for subject, each in calibrator.fits.items()
        if each.caution
    ] + [
        {"draw": draw, "subject": WHOLE_TASK, "caution": "prompts were too long and lost demonstrations"}
        for draw, calibrator in enumerate(drawn)
        if calibrator.fitted_on.get("shortened")
    ]
    row["per_subject"] = WHOLE_TASK not in first.fits
    names, index = np.unique(subjects, return_inverse=True)
    row["subjects"] = {
        name: {"n": int(chosen.sum()), "accuracy": float(correct[chosen].mean())}
        | {"temperature": getattr(first.fit_for(name), "temperature", None)}
        | _calibration(confidence[chosen], correct[chosen])
        for name, chosen in zip(names.tolist(), (index == each for each in range(len(names))), strict=True)
        if len(names) > 1
    }
    return row


def _calibration(confidence: Floats, correct: Floats) -> Row:
    return {"confidence": float(confidence.mean()), "ece": metrics.ece(confidence, correct)}


def _temperature(calibrator: Calibrator) -> float | None:
    """The median over subjects, if each has its own."""
    temperatures = [each.temperature for each in calibrator.fits.values() if isinstance(each, Temperature)]
    return float(np.median(temperatures)) if temperatures else None


def _intervals(confidences: dict[Any, Floats], correct: Floats) -> dict[str, Row]:
    """One set of resamples for all methods, so that the change from `none` is paired."""
    statistics: dict[str, Statistic] = {"accuracy": metrics.weighted_mean(correct)}
    for name, confidence in confidences.items():
        statistics[f"{name} confidence"] = metrics.weighted_mean(confidence)
        statistics[f"{name} ece"] = metrics.weighted_ece(confidence, correct)
    values = resampled(statistics, len(correct))
    return {
        name: {
            "accuracy": central_95(values["accuracy"]),
            "confidence": central_95(values[f"{name} confidence"]),
            "ece": central_95(values[f"{name} ece"]),
            "ece_change": central_95(values[f"{name} ece"] - values["none ece"]),
        }
        for name in confidences
    }


def _base_figures(predictions: Predictions) -> Row:
    return {key: predictions.about[key] for key in ("model", "shots")} | point_figures(predictions)
