"""What `predict` returns, and its file."""

import json
import re
from pathlib import Path
from typing import Any

import pandas as pd

from alignment_lab.errors import LabError
from alignment_lab.report.markup import as_csv
from alignment_lab.storage import require_ours, write_text

COLUMNS = ("id", "question", "answer", "option", "confidence", "uncalibrated_confidence", "letter_mass")
_BYTE_ORDER_MARK = "\ufeff"
"""Without it, Excel does not read a CSV file as UTF-8."""
_JSON_VALUE = r'(?:"(?:[^"\\]|\\.)*+"|[\w.+-]+)'
_FIRST_LINES = {
    ".csv": _BYTE_ORDER_MARK + re.escape(",".join(f'"{column}"' for column in COLUMNS)),
    ".jsonl": r"\{" + ", ".join(f'"{column}": {_JSON_VALUE}' for column in COLUMNS) + r"\}",
}


class Answers(list[dict[str, Any]]):
    """A flat record for each question: the model's answer, and its calibrated confidence."""

    def to_pandas(self) -> pd.DataFrame:
        return pd.DataFrame(list(self))

    def save(self, path: str | Path) -> None:
        """Write the answers as .jsonl or .csv. Only an earlier file of answers is overwritten."""
        path = answers_destination(path)
        if path.suffix.lower() == ".csv":
            write_text(path, _BYTE_ORDER_MARK + as_csv(self))
        else:
            write_text(path, "".join(json.dumps(record) + "\n" for record in self))

    def _repr_html_(self) -> str:
        return self.to_pandas().to_html(max_rows=20, classes="tex2jax_ignore mathjax_ignore")


def answers_destination(path: str | Path) -> Path:
    """Check that answers can be written at `path`, and that nothing else would be lost by it."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in _FIRST_LINES:
        raise LabError(f"{path}: the ending chooses the format. End the name in .jsonl or .csv.")
    return require_ours(path, _FIRST_LINES[path.suffix.lower()].encode(), "earlier answers")
