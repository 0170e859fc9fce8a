"""An analysis as DataFrames, from which the tables and the plots are made."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from alignment_lab.eval.compare import Curve, Difference
from alignment_lab.eval.intervals import wilson_95
from alignment_lab.eval.metrics import reliability_bins
from alignment_lab.eval.pooling import Group
from alignment_lab.eval.registry import METRICS

_RISK_POINTS = 200


def levels(groups: Sequence[Group], metric: str) -> pd.DataFrame:
    """Return a row for each group, with the metric's mean `value` over its seeds and draws.

    A single result has an interval from `low` to `high`. Several have each one's value in `repeats`.
    """
    rows = []
    for group in groups:
        key, first = shown_key(group, metric), group.first
        interval, repeats = first.metrics.intervals.get(key), []
        if group.results[1:]:
            interval, repeats = None, [result.metrics[key] for result in group.results]
        elif first.calibration and first.calibration.draws[1:] and metric in ("confidence", "ece"):
            repeats = [getattr(draw, metric) for draw in first.calibration.draws]
        low, high = interval or (None, None)
        rows.append(_names(group) | {"value": group.mean(key), "low": low, "high": high, "repeats": repeats})
    return pd.DataFrame(rows).astype({"value": float, "low": float, "high": float})


def changes(differences: Sequence[Difference], metric: str) -> pd.DataFrame:
    """Return a row for each difference, with the fields of its `Change`. They are NaN if it has none."""
    rows = []
    for each in differences:
        change = each.changes.get(metric)
        numbers = asdict(change) if change else dict.fromkeys(["value", "low", "high", "before", "after"])
        rows.append(
            _names(each.group)
            | {name: float("nan") if value is None else value for name, value in numbers.items()}
            | {"excludes_zero": bool(change and change.direction) and metric != "drift"}
        )
    return pd.DataFrame(rows)


def curves(trainings: Iterable[Curve]) -> pd.DataFrame:
    """Return a row for each training and step, with a column for each metric."""
    return pd.DataFrame(
        {"label": curve.model.name, "kind": curve.model.scheme, "seed": curve.model.seed or 0, "step": step}
        | {metric: float("nan") if value is None else value for metric, value in values.items()}
        for curve in trainings
        for step, values in curve.points.items()
    )


def reliability(group: Group) -> pd.DataFrame:
    """Return a row for each bin of confidence, with Wilson's interval of its accuracy.

    It is for the group's first seed and draw, as pooling them would count each question several times.
    """
    scores = group.first.predictions.scores
    bins = reliability_bins(scores.confidence, scores.correct)
    ends = [
        wilson_95(accuracy, count) if count else (accuracy, accuracy)
        for accuracy, count in zip(bins.accuracy, bins.counts, strict=True)
    ]
    low, high = zip(*ends, strict=True)
    return pd.DataFrame(
        _names(group)
        | {"left": bins.edges[:-1], "right": bins.edges[1:], "questions": bins.counts}
        | {"confidence": bins.confidence, "accuracy": bins.accuracy, "low": low, "high": high}
    )


def risk_coverage(group: Group) -> pd.DataFrame:
    """Return the share of questions `answered` and the `error` among them, as the threshold falls.

    Questions of equal confidence are answered together. `chosen` marks the calibrator's own threshold.
    """
    scores, calibration = group.first.predictions.scores, group.first.calibration
    _, step, counts = np.unique(-scores.normalized_confidence, return_inverse=True, return_counts=True)
    answered, wrong = counts.cumsum(), np.bincount(step, 1 - scores.correct).cumsum()
    kept = np.unique(np.searchsorted(answered, np.linspace(0, len(scores), _RISK_POINTS + 1)[1:]))
    points = [(answered[at] / len(scores), wrong[at] / answered[at], False) for at in kept]
    decisions = calibration.decisions if calibration else None
    if decisions and decisions.answered:
        points.append((decisions.answered, decisions.error_when_answered, True))
    limit = decisions.max_error if decisions else None
    return pd.DataFrame(points, columns=["answered", "error", "chosen"]).assign(limit=limit, **_names(group))


def subjects(groups: Sequence[Group], metric: str) -> pd.DataFrame:
    """Return a row for each subject, with its `n` and each group's mean over its seeds and draws."""
    rows = []
    for group in groups:
        key = shown_key(group, metric)
        rows += [
            (subject, metrics.n, group.label, metrics.values.get(key, metrics[metric]))
            for result in group.results
            for subject, metrics in result.subjects.items()
        ]
    long = pd.DataFrame(rows, columns=["subject", "n", "label", "value"])
    wide = long.pivot_table("value", "subject", "label", sort=False).sort_index()
    wide.insert(0, "n", long.groupby("subject")["n"].max(), allow_duplicates=True)
    return wide


def flat(rows: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    """Return JSON rows with a column for each single value, each swept key and each end of an interval."""
    return pd.DataFrame(
        {key: value for key, value in row.items() if not isinstance(value, dict | list)}
        | row["variant"]
        | {f"cross_validation_{key}": value for key, value in (row.get("cross_validation") or {}).items()}
        | {
            f"{metric}_{end}": value
            for metric, interval in row.get("intervals", {}).items()
            for end, value in zip(("low", "high"), interval or (None, None), strict=True)
        }
        for row in rows
    )


def shown_key(group: Group, metric: str) -> str:
    """Return the key under which a group's metric is read. Calibrations are shown renormalised."""
    normalized = f"{metric}_normalized"
    return normalized if group.first.method and normalized in METRICS else metric


def kind(group: Group) -> str:
    """Return the method, stage or scheme, which decides a group's colour."""
    return group.first.method or group.model.stage or group.model.scheme


def _names(group: Group) -> dict[str, str]:
    return {"label": group.label, "kind": kind(group)}
