"""Each question's scores as JSON Lines."""

import json
from collections.abc import Sequence
from pathlib import Path

from alignment_lab.errors import LabError
from alignment_lab.eval.predictions import Predictions
from alignment_lab.storage import replacing

_COLUMNS = ["id", "prompt", "options", "answer", "letter_logprobs", "format_logprob", "subject", "shots_used"]
_LABELS = ["task", "shots", "format", "style", "demonstrations", "draw"]


def checked_destination(destination: str | Path, inputs: Sequence[str | Path]) -> Path:
    path = Path(destination).expanduser()
    if path.is_dir() or any(path.resolve() == Path(each).expanduser().resolve() for each in inputs):
        raise LabError(f"{path} is a folder or one of the inputs, and cannot be written. Name a new file.")
    return path


def write_samples(predictions: Sequence[Predictions], path: Path) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
        for each in predictions:
            labels = {key: each.about[key] for key in _LABELS}
            for batch in each.table.select(_COLUMNS).to_batches(max_chunksize=1024):
                file.writelines(json.dumps(sample | labels) + "\n" for sample in batch.to_pylist())
