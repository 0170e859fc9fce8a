"""Flat records as JSON Lines, or as CSV whose text a spreadsheet will not run."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from alignment_lab.errors import LabError
from alignment_lab.storage import write_text

Records = Sequence[Mapping[str, Any]]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def check_suffix(path: Path) -> Path:
    if path.suffix.lower() not in (".jsonl", ".csv"):
        raise LabError(f"{path}: the ending chooses the format. End the name in .jsonl or .csv.")
    return path


def write_records(records: Records, path: Path) -> None:
    # Without the byte-order mark, Excel does not read a CSV file as UTF-8.
    write_text(path, "\ufeff" + as_csv(records) if path.suffix.lower() == ".csv" else as_json_lines(records))


def as_json_lines(records: Records) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


def as_csv(records: Records) -> str:
    text = io.StringIO()
    # Text is always quoted, so that a spreadsheet set to split at semicolons or tabs keeps it in one cell.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_inert, records[0]))
    writer.writerows(map(_inert, record.values()) for record in records)
    return text.getvalue()


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell
