"""What a model said to each question. Everything after scoring reads this, and loads no model."""

import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from alignment_lab.config.prompt import PromptConfig
from alignment_lab.errors import LabError
from alignment_lab.eval.metrics import Floats, Indices
from alignment_lab.eval.scores import Calibrated, Scores
from alignment_lab.runs import format_1
from alignment_lab.runs.fingerprint import Fingerprint
from alignment_lab.runs.model_ref import ModelRef
from alignment_lab.storage import replacing

if TYPE_CHECKING:
    from pandas import DataFrame

    from alignment_lab.models.scorer import LetterScores
    from alignment_lab.questions.encoded import EncodedEvalSet

FORMAT_VERSION = 1
_METADATA_KEY = b"alignment_lab"

Hashes = NDArray[np.uint64]


@dataclass(frozen=True)
class Predictions:
    table: pa.Table = field(repr=False)
    """A row for each question. docs/runs.md lists the columns."""
    model: ModelRef
    task: str
    prompt: PromptConfig
    fingerprint: Fingerprint = field(default_factory=Fingerprint, repr=False)
    """What the scores depend on."""
    partial: str = ""
    """What the task's files lack, if anything."""
    n_trained: int = 0
    """How many of the task's questions were left out because a model was trained on them."""
    skipped: tuple[str, ...] = ()
    """The ids of the questions that were too long for the model."""
    calibrated: Calibrated | None = field(default=None, repr=False)
    """Set by a calibrator. The table always holds the model's own scores."""

    @classmethod
    def of(
        cls, model: ModelRef, encoded: "EncodedEvalSet", scored: "LetterScores", fingerprint: Fingerprint
    ) -> Self:
        encoded = scored.fitted or encoded
        questions = [item.question for item in encoded.items]
        letters = zip(scored.letter_logprobs.tolist(), questions, strict=True)
        identifier = scored.format_logprob
        columns = {
            "id": [question.id for question in questions],
            "subject": [question.subject for question in questions],
            "question": [question.text for question in questions],
            "prompt": pa.array([item.prompt for item in encoded.items], pa.large_string()),
            "options": [question.options for question in questions],
            "answer": [question.answer for question in questions],
            "shots_used": [item.shots for item in encoded.items],
            "letter_logprobs": [row[: len(question.options)] for row, question in letters],
            "format_logprob": pa.nulls(len(questions), pa.float64()) if identifier is None else identifier,
            "instead_of_identifier": pa.array(scored.instead_of_identifier, pa.string()),
            "instead_of_letter": pa.array(scored.instead_of_letter, pa.string()),
        }
        if scored.missing is not None:
            columns["missing"] = pa.array(scored.missing, pa.string())
        task = encoded.task
        about = (fingerprint, task.partial, task.n_trained, encoded.skipped)
        return cls(pa.table(columns), model, task.name, encoded.prompt, *about)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        try:
            table = pq.ParquetFile(path, page_checksum_verification=True).read()
            about = json.loads((table.schema.metadata or {})[_METADATA_KEY])
            if about["format_version"] > FORMAT_VERSION:
                raise LabError(f"{path} was written by a later alignment-lab. Upgrade to read it.")
            about = format_1.split_partial(about["partial"]) | about
            parts = about.get("fingerprint") or {key: about[key] for key in ("weights", "precision")}
            return cls(
                table,
                ModelRef.from_json(about),
                about["task"],
                PromptConfig.of(about),
                Fingerprint(parts),
                format_1.split_partial(about["partial"])["partial"],
                about["n_trained"],
                tuple(about["skipped"]),
            )
        except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
            raise LabError(
                f"{path} is not a readable file of predictions. If it is damaged, delete it and run the "
                "command that made it again."
            ) from error

    def save(self, path: Path) -> None:
        metadata = {_METADATA_KEY: json.dumps({"format_version": FORMAT_VERSION, **self.about})}
        with replacing(path) as draft:
            table = self.table.replace_schema_metadata(metadata)
            pq.write_table(table, draft, compression="zstd", write_page_checksum=True)

    @property
    def about(self) -> dict[str, Any]:
        """The model, the task and the prompt, as the file's metadata holds them."""
        return {
            **self.model.row_keys(),
            **self.fingerprint.only("precision", "weights").parts,
            "task": self.task,
            **asdict(self.prompt),
            "partial": self.partial,
            "n_trained": self.n_trained,
            "skipped": list(self.skipped),
            "fingerprint": dict(self.fingerprint.parts),
        }

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def letter_logprobs(self) -> Floats:
        """(N, K) log-probabilities over the whole vocabulary, padded with -inf."""
        column = self.table["letter_logprobs"]
        counts = pc.list_value_length(column).to_numpy()
        padded = np.full((len(counts), counts.max()), -np.inf)
        padded[np.arange(counts.max()) < counts[:, None]] = pc.list_flatten(column).to_numpy()
        return padded

    @cached_property
    def format_logprob(self) -> Floats | None:
        column = self.table["format_logprob"]
        return None if column.null_count else column.to_numpy()

    @property
    def answers(self) -> Indices:
        return self.table["answer"].to_numpy()

    @property
    def ids(self) -> list[str]:
        return self.table["id"].to_pylist()

    @cached_property
    def subjects(self) -> NDArray[np.str_]:
        names = self.table["subject"].combine_chunks().dictionary_encode()
        return np.array(names.dictionary.to_pylist())[names.indices.to_numpy()]

    @cached_property
    def scores(self) -> Scores:
        """The arrays that the metrics are computed from, with each question's prediction and confidence."""
        return Scores(self.letter_logprobs, self.answers, self.format_logprob, self.calibrated)

    def only(self, ids: Collection[str]) -> Self:
        """Keep these questions. Calibrate afterwards, not before."""
        return replace(self, table=self.table.filter(pc.is_in(self.table["id"], pa.array(list(ids)))))

    def joined(self, others: Sequence[Self], ids: Sequence[str]) -> Self:
        """Add the rows of `others`, in the order of `ids`, of which a server may have skipped some."""
        parts = (self, *others)
        if not any(map(len, parts)):
            raise LabError(f"No question of {self.task} fits the server's context. Make that longer.")
        table = pa.concat_tables(part.table for part in parts if len(part))
        order = pc.index_in(pa.array(ids), table["id"].combine_chunks()).drop_null()
        skipped = dict.fromkeys(name for part in parts for name in part.skipped)
        return replace(self, table=table.take(order), skipped=tuple(skipped))

    def hashed(self) -> Self:
        """Replace the text by hashes, and sort the rows by the hash of their id.

        Two such tables line up question by question, and hundreds of them fit in memory.
        The column `row` says where each question was.
        """
        table = self.table
        options = _hashes(pc.binary_join(table["options"], "\x1f"))
        texts = pc.binary_join_element_wise(table["subject"], table["question"], "\x1f")
        content = _hashes(texts) * np.uint64(31) + options + self.answers.astype(np.uint64)
        columns = {"id": _hashes(table["id"]), "question": content, "prompt": _hashes(table["prompt"])}
        columns |= {name: table[name] for name in ("subject", "answer", "letter_logprobs", "format_logprob")}
        return replace(self, table=pa.table(columns | {"row": np.arange(len(table))}).sort_by("id"))

    def to_pandas(self) -> "DataFrame":
        """The table, with each question's `predicted` option (from 0) and the `confidence` in it."""
        return self.table.to_pandas().assign(
            predicted=self.scores.predicted, confidence=self.scores.confidence
        )


@dataclass(frozen=True)
class PredictionsFile:
    """Stored predictions, which are read when they are first needed."""

    run: Path
    name: str
    """The path from the run directory."""

    def load(self) -> Predictions:
        return Predictions.load(self.run / self.name)

    @cached_property
    def hashed(self) -> Predictions:
        return self.load().hashed()


def _hashes(column: pa.ChunkedArray) -> Hashes:
    texts = pa.concat_arrays([pa.array([], pa.large_binary()), *column.cast(pa.large_binary()).chunks])
    _, offsets, content = texts.buffers()
    return _hashes_of_buffers(offsets.to_pybytes()[: 8 * (len(texts) + 1)], content.to_pybytes())


@lru_cache(maxsize=4)
def _hashes_of_buffers(offsets: bytes, content: bytes) -> Hashes:
    """A study's checkpoints all have the same four columns of text, so each is hashed once."""
    spans = pairwise(np.frombuffer(offsets, np.int64).tolist())
    return np.fromiter((xxh3_64_intdigest(content[start:end]) for start, end in spans), np.uint64)
