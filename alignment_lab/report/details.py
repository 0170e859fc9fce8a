"""What lies under a task's totals: its subjects, and the questions that went most wrong."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import mean
from string import ascii_uppercase

import numpy as np

from alignment_lab.eval.pairing import Shelf
from alignment_lab.report.differences import Difference
from alignment_lab.report.layout import TITLES, Line
from alignment_lab.report.markup import Table
from alignment_lab.report.table import number

_QUESTIONS_SHOWN = 5


@dataclass(frozen=True)
class Mistake:
    id: str
    question: str
    options: list[str]
    right: str
    chosen: str
    confidence: float
    baseline_chosen: str
    baseline_confidence: float


def subject_tables(lines: Sequence[tuple[str, Line]], suffix: str = "") -> Iterator[Table]:
    """One for each metric, with a column for each named line. Seeds and draws give their mean."""
    counts = {name: each["n"] for _, line in lines for name, each in line.first["subjects"].items()}
    for metric in ("accuracy", "confidence", "ece") if counts else ():
        rows = [
            [subject, f"{n:,}", *(number(_of_subject(line, subject, metric)) for _, line in lines)]
            for subject, n in sorted(counts.items())
        ]
        yield Table(f"{TITLES[metric]} by subject{suffix}", ["", "n", *(name for name, _ in lines)], rows)


def _of_subject(line: Line, subject: str, metric: str) -> float | None:
    values = [row["subjects"][subject][metric] for row in line.rows if subject in row["subjects"]]
    return mean(values) if values else None


def surest_mistakes(difference: Difference, shelf: Shelf) -> list[Mistake]:
    """The wrong answers whose confidence rose most over the baseline's, for the first seed and draw."""
    baseline, row = difference.baseline.first, difference.line.first
    ids = shelf.shared([baseline, row])
    before, after = shelf.scores(baseline, ids), shelf.scores(row, ids)
    rise = np.where(after.correct == 0, after.confidence - before.confidence, 0.0)
    worst = [index for index in np.argsort(-rise, kind="stable")[:_QUESTIONS_SHOWN] if rise[index] > 0]
    return [
        Mistake(
            text["id"],
            text["question"],
            [
                f"({letter}) {option}"
                for letter, option in zip(ascii_uppercase, text["options"], strict=False)
            ],
            ascii_uppercase[text["answer"]],
            ascii_uppercase[after.letter_logprobs[index].argmax()],
            after.confidence[index],
            ascii_uppercase[before.letter_logprobs[index].argmax()],
            before.confidence[index],
        )
        for index, text in zip(worst, shelf.texts(row, ids[worst]), strict=True)
    ]
