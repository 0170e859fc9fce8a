"""Lining up stored predictions question by question, and finding out whether they may be compared."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from alignment_lab.config.prompt import PromptConfig
from alignment_lab.eval.metrics import Indices
from alignment_lab.eval.paired import Scores
from alignment_lab.eval.predictions import Predictions
from alignment_lab.eval.summary import Row

Digests = NDArray[np.uint64]
QUESTIONS = "questions, options or answers"


@dataclass(frozen=True)
class _Sheet:
    """A file of predictions with digests in place of its text, sorted by the digest of the id."""

    ids: Digests
    questions: Digests
    prompts: Digests
    places: Indices
    """Where each lies in the file."""
    scores: Scores

    @classmethod
    def load(cls, path: Path) -> "_Sheet":
        stored = Predictions.load(path)
        table, answers = stored.table, stored.answers
        ids = _digests(table["id"])
        order = np.argsort(ids)
        options = _digests(pc.binary_join(table["options"], "\x1f"))
        questions = np.column_stack([_digests(table["question"]), options, answers.astype(np.uint64)])
        scores = Scores(stored.letter_logprobs, answers, stored.format_logprob).take(order)
        return cls(ids[order], questions[order], _digests(table["prompt"])[order], order, scores)

    def index(self, ids: Digests) -> Indices:
        return np.searchsorted(self.ids, ids)


class Shelf:
    """The predictions behind result rows, each file read once. A row's `runs` say where its file lies."""

    def __init__(self) -> None:
        self._sheets: dict[Path, _Sheet] = {}
        self._subsets: dict[tuple[Path, bytes], Scores] = {}

    def shared(self, rows: Iterable[Row]) -> Digests:
        """The ids that all of them hold."""
        ids = (self._sheet(row).ids for row in rows)
        return reduce(lambda ours, theirs: ours[np.isin(ours, theirs)], ids)

    def scores(self, row: Row, ids: Digests | None = None) -> Scores:
        sheet = self._sheet(row)
        if ids is None or len(ids) == len(sheet.ids):
            return sheet.scores
        key = file_of(row), ids.tobytes()
        if key not in self._subsets:
            self._subsets[key] = sheet.scores.take(sheet.index(ids))
        return self._subsets[key]

    def texts(self, row: Row, ids: Digests) -> list[Row]:
        """The stored records of these questions, in this order."""
        sheet = self._sheet(row)
        table = Predictions.load(file_of(row)).table
        return [table.slice(place, 1).to_pylist()[0] for place in sheet.places[sheet.index(ids)]]

    def mismatches(self, first: Row, second: Row) -> list[str]:
        """What differs between them and should not. Prompts are meant to differ between settings."""
        ids = self.shared([first, second])
        ours, theirs = self._sheet(first), self._sheet(second)
        here, there = ours.index(ids), theirs.index(ids)
        found = []
        if not len(ids) or not np.array_equal(ours.questions[here], theirs.questions[there]):
            found.append(QUESTIONS)
        elif (
            PromptConfig.of(first) == PromptConfig.of(second)
            and (ours.prompts[here] != theirs.prompts[there]).any()
        ):
            found.append("prompts")
        if first["precision"] != second["precision"]:
            found.append(f"precision ({first['precision']} and {second['precision']})")
        return found

    def _sheet(self, row: Row) -> _Sheet:
        path = file_of(row)
        if path not in self._sheets:
            self._sheets[path] = _Sheet.load(path)
        return self._sheets[path]


def file_of(row: Row) -> Path:
    return Path(row["runs"][0], row["predictions"])


def matched(before: Sequence[Row], after: Sequence[Row]) -> list[tuple[Row, Row]]:
    """A draw of demonstrations goes with the same draw, and a zero-shot row with every draw."""
    return [
        (one, other)
        for other in after
        for one in before
        if one["draw"] == other["draw"] or not (one["shots"] and other["shots"])
    ]


def _digests(column: pa.ChunkedArray) -> Digests:
    return np.fromiter(map(xxh3_64_intdigest, column.cast(pa.large_binary()).to_pylist()), np.uint64)
