"""What a model said to each question. Everything after scoring reads this, and loads no model."""

import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from alignment_lab.errors import LabError
from alignment_lab.storage import replacing

if TYPE_CHECKING:
    from alignment_lab.models.scorer import LetterScores
    from alignment_lab.questions.encoded import EncodedEvalSet

FORMAT_VERSION = 1
_METADATA_KEY = b"alignment_lab"


@dataclass(frozen=True)
class Predictions:
    table: pa.Table
    """A row for each question."""
    about: dict[str, Any]
    """The task, its setting and the skipped questions; in a stored file, also the model."""

    @classmethod
    def of(
        cls,
        exam: "EncodedEvalSet",
        scores: "LetterScores",
    ) -> "Predictions":
        letter_logprobs, format_logprob = scores.letter_logprobs, scores.format_logprob
        questions = [item.question for item in exam.items]
        ragged = [row[: len(q.options)] for row, q in zip(letter_logprobs.tolist(), questions, strict=True)]
        columns = {
            "id": [question.id for question in questions],
            "subject": [question.subject for question in questions],
            "question": [question.text for question in questions],
            "prompt": pa.array([item.prompt for item in exam.items], pa.large_string()),
            "options": [question.options for question in questions],
            "answer": [question.answer for question in questions],
            "shots_used": [item.shots for item in exam.items],
            "letter_logprobs": ragged,
            "format_logprob": pa.nulls(len(questions), pa.float64())
            if format_logprob is None
            else format_logprob,
            "instead_of_identifier": pa.array(scores.instead_of_identifier, pa.string()),
            "instead_of_letter": pa.array(scores.instead_of_letter, pa.string()),
        }
        about = {
            "task": exam.task,
            **asdict(exam.prompt),
            "partial": exam.partial,
            "skipped": list(exam.skipped),
        }
        return cls(pa.table(columns), about)

    @classmethod
    def joined(cls, parts: Sequence["Predictions"], exam: "EncodedEvalSet") -> "Predictions":
        """The parts of `exam` as one, in its order."""
        table = pa.concat_tables(part.table for part in parts)
        ids = pa.array([item.question.id for item in exam.items])
        return cls(table.take(pc.index_in(ids, table["id"].combine_chunks())), parts[0].about)

    @classmethod
    def load(cls, path: str | Path) -> "Predictions":
        try:
            table = pq.ParquetFile(path).read()
            about = json.loads((table.schema.metadata or {})[_METADATA_KEY])
        except (OSError, ValueError, KeyError) as error:
            raise LabError(
                f"{path} is not a readable file of predictions. If it is damaged, delete it and run again."
            ) from error
        if about.pop("format_version") > FORMAT_VERSION:
            raise LabError(f"{path} was written by a later alignment-lab. Upgrade to read it.")
        return cls(table, about)

    def save(self, path: Path) -> None:
        metadata = {_METADATA_KEY: json.dumps({"format_version": FORMAT_VERSION, **self.about})}
        with replacing(path) as draft:
            pq.write_table(self.table.replace_schema_metadata(metadata), draft, compression="zstd")

    def only(self, ids: Collection[str]) -> "Predictions":
        return replace(self, table=self.table.filter(pc.is_in(self.table["id"], pa.array(list(ids)))))

    @cached_property
    def letter_logprobs(self) -> NDArray[np.float64]:
        """(N, K), raw, with -inf where a question has fewer options."""
        column = self.table["letter_logprobs"]
        counts = pc.list_value_length(column).to_numpy()
        padded = np.full((len(counts), counts.max()), -np.inf)
        padded[np.arange(counts.max()) < counts[:, None]] = pc.list_flatten(column).to_numpy()
        return padded

    @property
    def ids(self) -> list[str]:
        return self.table["id"].to_pylist()

    @cached_property
    def subjects(self) -> NDArray[np.str_]:
        return np.array(self.table["subject"].to_pylist())

    @property
    def answers(self) -> NDArray[np.int64]:
        return self.table["answer"].to_numpy()

    @property
    def format_logprob(self) -> NDArray[np.float64] | None:
        column = self.table["format_logprob"]
        return None if column.null_count else column.to_numpy()
