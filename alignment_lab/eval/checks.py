"""Whether a score is an artefact of the options' order, or of reading letters instead of text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from alignment_lab.config.wording import Wording
from alignment_lab.eval.intervals import wilson_95
from alignment_lab.eval.measures import Interval, Measurements, measure_scores
from alignment_lab.eval.metrics import Floats
from alignment_lab.eval.predictions import Predictions
from alignment_lab.eval.scores import Scores
from alignment_lab.questions.question import Question
from alignment_lab.questions.rotations import Rotations, rotated_id
from alignment_lab.questions.written import read_answer


@dataclass(frozen=True)
class Share:
    """`count` of `n` questions."""

    count: int
    n: int

    @property
    def value(self) -> float | None:
        return self.count / self.n if self.n else None

    @property
    def interval(self) -> Interval | None:
        if not self.n:
            return None
        low, high = wilson_95(self.count / self.n, self.n)
        return Interval(max(low, 0.0), min(high, 1.0))


@dataclass(frozen=True)
class OrderCheck:
    """What `--rotate` found."""

    consistency: Share
    """Of the rotated questions, those on which the same option wins in every rotation."""
    n_fixed: int
    n_too_long: int
    averaged: Measurements = field(repr=False)
    """The metrics of each option's mean probability over the rotations, on all the questions."""

    @classmethod
    def of(cls, plain: Predictions, rotated: Predictions | None, rotations: Rotations) -> Self:
        letters, consistent = plain.letter_logprobs.copy(), []
        identifier = None if plain.format_logprob is None else plain.format_logprob.copy()
        options = plain.table["options"].to_pylist()
        for index, rows in rows_of_rotations(plain, rotated).items():
            assert rotated
            count = len(options[index])
            logprobs = by_letter(plain, index, rotated, rows)
            winners = (logprobs.argmax(axis=1) - np.arange(count)) % count
            consistent.append(len({options[index][winner] for winner in winners}) == 1)
            letters[index, :count] = _log_mean(by_option(logprobs))
            if identifier is not None and rotated.format_logprob is not None:
                identifier[index] = _log_mean(np.append(rotated.format_logprob[rows], identifier[index]))
        averaged = measure_scores(Scores(letters, plain.answers, identifier))
        too_long = max(rotations.n_too_long, len(plain) - len(consistent) - rotations.n_fixed)  # on a server
        return cls(Share(sum(consistent), len(consistent)), rotations.n_fixed, too_long, averaged)

    @property
    def n_unrotated(self) -> int:
        return self.n_fixed + self.n_too_long

    def to_json(self) -> dict[str, Any]:
        counts = {"n_rotated": self.consistency.n, "n_consistent": self.consistency.count}
        left = {"n_fixed": self.n_fixed, "n_too_long": self.n_too_long}
        return counts | left | {"averaged": self.averaged.to_json()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        consistency = Share(int(stored["n_consistent"]), int(stored["n_rotated"]))
        averaged = Measurements.from_json(stored["averaged"])
        return cls(consistency, int(stored["n_fixed"]), int(stored["n_too_long"]), averaged)


@dataclass(frozen=True)
class TextCheck:
    """What `--generate` found. Each share is of all the questions."""

    agreement: Share
    """The written answer is the option whose letter scored highest."""
    no_answer: Share
    accuracy: Share
    """The written answer is right."""

    @classmethod
    def of(
        cls, questions: Sequence[Question], texts: Sequence[str], scores: Scores, wording: Wording
    ) -> Self:
        agreeing = unanswered = right = 0
        for question, text, predicted in zip(questions, texts, scores.predicted, strict=True):
            if (option := read_answer(text, question, wording)) is None:
                unanswered += 1
            else:
                agreeing += question.options[option] == question.options[predicted]
                right += option == question.answer
        n = len(texts)
        return cls(Share(agreeing, n), Share(unanswered, n), Share(right, n if scores.labelled else 0))

    def to_json(self) -> dict[str, Any]:
        counts = {"n_agreeing": self.agreement, "n_no_answer": self.no_answer, "n_right": self.accuracy}
        return {"n": self.agreement.n} | {key: share.count for key, share in counts.items() if share.n}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        keys = ("n_agreeing", "n_no_answer", "n_right")
        return cls(
            *(Share(int(stored[key]), int(stored["n"])) if key in stored else Share(0, 0) for key in keys)
        )


@dataclass(frozen=True)
class CheckResults:
    """The checks that were asked for. The others are None."""

    order: OrderCheck | None = None
    text: TextCheck | None = None

    @property
    def shares(self) -> dict[str, Share]:
        """By their keys in a row."""
        shares = {"order_consistency": self.order.consistency} if self.order else {}
        if text := self.text:
            shares |= {
                "text_agreement": text.agreement,
                "text_no_answer": text.no_answer,
                "text_accuracy": text.accuracy,
            }
        return shares

    @property
    def values(self) -> dict[str, float | None]:
        """Every number under a name of its own. The averaged distribution's metrics begin with `rotated_`."""
        values = {key: share.value for key, share in self.shares.items()}
        if self.order:
            values["n_unrotated"] = self.order.n_unrotated
            values |= {f"rotated_{key}": value for key, value in self.order.averaged.values.items()}
        return values

    def add_to(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return a result's row with the keys of its checks."""
        for key, share in self.shares.items():
            row[key] = share.value
            row.setdefault("intervals", {})[key] = share.interval and list(share.interval)
        if self.order:
            row |= {"n_unrotated": self.order.n_unrotated, "rotations": self.order.to_json()}
        return row | {"texts": self.text.to_json()} if self.text else row

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Self:
        return cls(
            OrderCheck.from_json(row["rotations"]) if "rotations" in row else None,
            TextCheck.from_json(row["texts"]) if "texts" in row else None,
        )


def rows_of_rotations(plain: Predictions, rotated: Predictions | None) -> dict[int, list[int]]:
    """For each row of `plain` that was rotated, the rows of `rotated` that hold rotations 1 to K - 1."""
    row_of = {name: row for row, name in enumerate(rotated.ids if rotated else ())}
    counts = np.isfinite(plain.letter_logprobs).sum(axis=1)
    return {
        index: [row_of[rotated_id(name, shift)] for shift in range(1, counts[index])]
        for index, name in enumerate(plain.ids)
        if all(rotated_id(name, shift) in row_of for shift in range(1, counts[index]))
    }


def by_letter(plain: Predictions, index: int, rotated: Predictions, rows: list[int]) -> Floats:
    """Return one question's log-probabilities as (K rotations, K letters)."""
    count = len(rows) + 1
    return np.vstack([plain.letter_logprobs[index, :count], rotated.letter_logprobs[rows, :count]])


def by_option(logprobs: Floats) -> Floats:
    """Turn (K rotations, K letters) into (K rotations, K options in the file's order)."""
    shifts = np.arange(len(logprobs))[:, None]
    return logprobs[shifts, (shifts + shifts.T) % len(logprobs)]


def _log_mean(logprobs: Floats) -> Floats:
    """Sorted first, so that options with the same probabilities in another order tie exactly."""
    return np.logaddexp.reduce(np.sort(logprobs, axis=0), axis=0) - np.log(len(logprobs))
