"""Each question's scores as JSON Lines."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from alignment_lab.eval.checks import by_letter, by_option, rows_of_rotations
from alignment_lab.eval.evaluator import Evaluation
from alignment_lab.eval.predictions import Predictions
from alignment_lab.questions.written import read_answer
from alignment_lab.storage import replacing, require_ours

_COLUMNS = ["id", "prompt", "options", "answer", "letter_logprobs", "format_logprob", "subject", "shots_used"]
_FIRST_LINE = rb'\{"id": .*"letter_logprobs": .*"draw": \d+\}'


def samples_destination(destination: str | Path) -> Path:
    """Check before any work is done that only earlier samples would be overwritten."""
    return require_ours(Path(destination).expanduser(), _FIRST_LINE, "samples")


def write_samples(scored: Iterable[Predictions | Evaluation], path: Path) -> None:
    """Write a line for each question. An evaluation's lines also have its rotations and written answers."""
    with replacing(samples_destination(path)) as draft, draft.open("w", encoding="utf-8") as file:
        for each in scored:
            file.writelines(json.dumps(sample) + "\n" for sample in _samples(each))


def _samples(scored: Predictions | Evaluation) -> Iterator[dict[str, Any]]:
    predictions = scored.predictions() if isinstance(scored, Evaluation) else scored
    checks = _columns_of_checks(scored, predictions) if isinstance(scored, Evaluation) else {}
    labels = {**predictions.model.variant, "task": predictions.task, **asdict(predictions.prompt)}
    batches = predictions.table.select(
        _COLUMNS + ["missing"] * ("missing" in predictions.table.column_names)
    ).to_batches(max_chunksize=1024)
    for index, sample in enumerate(sample for batch in batches for sample in batch.to_pylist()):
        yield sample | {key: column[index] for key, column in checks.items()} | labels


def _columns_of_checks(evaluation: Evaluation, plain: Predictions) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    encoded = evaluation.encoded
    if encoded.checks.rotate:
        columns["rotation_logprobs"] = [None] * len(plain)
    if evaluation.rotated:
        rotated = evaluation.rotated.predictions()
        for index, rows in rows_of_rotations(plain, rotated).items():
            columns["rotation_logprobs"][index] = by_option(by_letter(plain, index, rotated, rows)).tolist()
    if evaluation.generation:
        columns["text"] = evaluation.generation.texts(plain.ids)
        columns["text_answer"] = [
            read_answer(text, item.question, encoded.task.wording)
            for text, item in zip(columns["text"], encoded.only(set(plain.ids)).items, strict=True)
        ]
    return columns
