"""Each question's scores as JSON Lines."""

import json
from collections.abc import Sequence
from pathlib import Path

from alignment_lab.errors import LabError
from alignment_lab.eval.predictions import Predictions
from alignment_lab.storage import replacing

_COLUMNS = ["id", "prompt", "options", "answer", "letter_logprobs", "format_logprob", "subject", "shots_used"]
_LABELS = ["task", "shots", "format", "style", "demonstrations", "draw"]


def samples_destination(destination: str | Path) -> Path:
    """Only earlier samples are ever overwritten, and never, say, a file of questions."""
    path = Path(destination).expanduser()
    if path.is_file():
        with path.open("rb") as file:
            first = file.readline()
        if not first or b'"letter_logprobs"' in first:
            return path
    if path.exists():
        raise LabError(f"--samples {path} exists, and holds something other than samples. Name a new file.")
    return path


def write_samples(predictions: Sequence[Predictions], path: Path) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
        for each in predictions:
            labels = {key: each.about[key] for key in _LABELS}
            for batch in each.table.select(_COLUMNS).to_batches(max_chunksize=1024):
                file.writelines(json.dumps(sample | labels) + "\n" for sample in batch.to_pylist())
