"""What `predict` returns, and its file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from alignment_lab.errors import LabError
from alignment_lab.report.markup import as_csv
from alignment_lab.storage import replacing, require_ours

COLUMNS = ("id", "question", "answer", "option", "confidence", "uncalibrated_confidence", "letter_mass")
"""Every file of answers starts with these. Release 0.1.0 wrote no others."""
_ADDED_COLUMNS = ("probabilities", "answer_set", "abstain", "shots_used", "missing_letters")
_ROWS_AT_ONCE = 10_000
_BYTE_ORDER_MARK = "\ufeff"
"""Without it, Excel does not read a CSV file as UTF-8."""
_JSON_VALUE = r'(?:"(?:[^"\\]|\\.)*+"|[\w.+-]+|\[[^\]]*\])'
_FIRST_LINES = {
    ".csv": _BYTE_ORDER_MARK
    + ",".join(f'"{column}"' for column in COLUMNS)
    + "".join(f'(?:,"{column}")?' for column in _ADDED_COLUMNS),
    ".jsonl": r"\{"
    + ", ".join(f'"{column}": {_JSON_VALUE}' for column in COLUMNS)
    + "".join(f'(?:, "{column}": {_JSON_VALUE})?' for column in _ADDED_COLUMNS)
    + r"\}",
}


class Answers(list[dict[str, Any]]):
    """A record for each question: the model's answer, its calibrated confidence, and the decisions."""

    def to_pandas(self) -> pd.DataFrame:
        return pd.DataFrame(list(self))

    def save(self, path: str | Path) -> None:
        """Write the answers as .jsonl or .csv. Only an earlier file of answers is overwritten."""
        path = answers_destination(path)
        with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            if path.suffix.lower() == ".csv":
                file.writelines(self._csv_parts())
            else:
                file.writelines(json.dumps(record) + "\n" for record in self)

    def _csv_parts(self) -> Iterator[str]:
        """A list takes one cell, as JSON."""
        for start in range(0, len(self), _ROWS_AT_ONCE):
            text = as_csv([_with_lists_as_text(each) for each in self[start : start + _ROWS_AT_ONCE]])
            yield (
                text.partition("\n")[2] if start else _BYTE_ORDER_MARK + text
            )  # Only the first has the header.

    def _repr_html_(self) -> str:
        return self.to_pandas().to_html(max_rows=20, classes="tex2jax_ignore mathjax_ignore")


def answers_destination(path: str | Path) -> Path:
    """Check that answers can be written at `path`, and that nothing else would be lost by it."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in _FIRST_LINES:
        raise LabError(f"{path}: the ending chooses the format. End the name in .jsonl or .csv.")
    return require_ours(path, _FIRST_LINES[path.suffix.lower()].encode(), "earlier answers")


def _with_lists_as_text(record: dict[str, Any]) -> dict[str, Any]:
    return {key: json.dumps(value) if isinstance(value, list) else value for key, value in record.items()}
