"""The figures of one set of predictions, as a row of results."""

from collections import Counter
from typing import Any

import numpy as np

from alignment_lab.eval.measures import measure
from alignment_lab.eval.predictions import Predictions

Row = dict[str, Any]
_RIVALS_SHOWN = 5


def summarize(predictions: Predictions) -> Row:
    """What was scored, its metrics with intervals, and the metrics of each subject."""
    row = identity(predictions)
    row |= measure(predictions.letter_logprobs, predictions.answers, predictions.format_logprob)
    names, subject_of = np.unique(predictions.subjects, return_inverse=True)
    row["subjects"] = {
        name: point_figures(predictions, subject_of == index)
        for index, name in enumerate(names.tolist())
        if len(names) > 1
    }
    return row


def identity(predictions: Predictions) -> Row:
    """What was scored and what could not be, and which tokens the model wanted in place of an answer."""
    about, table = predictions.about, predictions.table
    row = {key: value for key, value in about.items() if key != "skipped"}
    row["n_skipped"] = len(about["skipped"])
    row["n_fewer_shots"] = int((table["shots_used"].to_numpy() < about["shots"]).sum())
    for column in ("instead_of_identifier", "instead_of_letter"):
        wanted = Counter(table[column].drop_null().to_pylist()).most_common(_RIVALS_SHOWN)
        row[column] = {token: count / len(table) for token, count in wanted}
    return row


def point_figures(predictions: Predictions, chosen: Any = slice(None)) -> Row:
    """The metrics of the chosen questions, without intervals."""
    identifier = predictions.format_logprob
    return measure(
        predictions.letter_logprobs[chosen],
        predictions.answers[chosen],
        None if identifier is None else identifier[chosen],
        intervals=False,
    )
