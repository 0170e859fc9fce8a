"""Each question's scores as JSON Lines."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from alignment_lab.eval.predictions import Predictions
from alignment_lab.storage import replacing, require_ours

_COLUMNS = ["id", "prompt", "options", "answer", "letter_logprobs", "format_logprob", "subject", "shots_used"]
_FIRST_LINE = rb'\{"id": .*"letter_logprobs": .*"draw": \d+\}'


def samples_destination(destination: str | Path) -> Path:
    """Check before any work is done that only earlier samples would be overwritten."""
    return require_ours(Path(destination).expanduser(), _FIRST_LINE, "samples")


def write_samples(predictions: Iterable[Predictions], path: Path) -> None:
    with replacing(samples_destination(path)) as draft, draft.open("w", encoding="utf-8") as file:
        for each in predictions:
            labels = {"task": each.task, **asdict(each.prompt)}
            for batch in each.table.select(_COLUMNS).to_batches(max_chunksize=1024):
                file.writelines(json.dumps(sample | labels) + "\n" for sample in batch.to_pylist())
