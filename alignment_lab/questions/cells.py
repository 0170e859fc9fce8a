"""Rows of a file, and the text of their cells."""

import math
import unicodedata
from dataclasses import dataclass
from typing import Any, NamedTuple

from alignment_lab.errors import LabError


class Row(NamedTuple):
    place: str
    """File and row, as an error message names them."""
    cells: dict[str, Any]


@dataclass(frozen=True)
class Unreadable:
    """A cell whose text is not known. It is an error only in a column that is used."""

    cause: str


def cell_text(value: Any, place: str) -> str:
    """One value as text without outer white space or no-break spaces; a missing value is empty."""
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ").strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, Unreadable):
        raise LabError(f"{place}: {value.cause}")
    if isinstance(value, list | dict | tuple | bytes):
        raise LabError(
            f"{place}: {excerpt(value)} stands where one text is expected. Write it as plain text."
        )
    return str(value)


def fold(text: str) -> str:
    """Text for comparison: letter case, spacing and the Unicode form of a character make no difference."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def excerpt(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
