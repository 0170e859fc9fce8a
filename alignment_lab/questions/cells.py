"""Rows of a table, and the text of their cells."""

import hashlib
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from alignment_lab.errors import LabError

_SURROGATE = re.compile(r"[\ud800-\udfff]")
_TRUE, _FALSE = ("yes", "true", "y", "t"), ("no", "false", "n", "f")


class Row(NamedTuple):
    place: str
    """The file and row, as an error message names them."""
    cells: dict[str, Any]


@dataclass(frozen=True)
class Unreadable:
    """A cell whose text is not known. It is an error only in a column that is used."""

    cause: str


@dataclass(frozen=True)
class ClassLabel:
    """A cell that `datasets` stores as a number, counted from 0, which stands for a name."""

    number: int
    name: str


def cell_text(value: Any, place: str) -> str:
    """Return a cell as text, without outer white space or no-break spaces. A missing value is empty."""
    if isinstance(value, str):
        check_characters(value, place)
        return value.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ").strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, ClassLabel):
        return cell_text(value.name, place)
    if isinstance(value, Unreadable):
        raise LabError(f"{place}: {value.cause}")
    if isinstance(value, list | dict | tuple | set | bytes):
        raise LabError(
            f"{place}: {excerpt(value)} stands where one text is expected. Write it as plain text."
        )
    return str(value)


def check_characters(text: str, place: str) -> None:
    """Refuse a lone surrogate, which JSON and Python allow in a string but no tokenizer accepts."""
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise LabError(
            f"{place}: {excerpt(text[max(half.start() - 30, 0) : half.end()])} ends in half of a character, "
            "as when a text is cut in the middle of an emoji. Complete that character or remove it."
        )


def any_filled(cells: Iterable[Any]) -> bool:
    """Whether a row holds anything but empty cells."""
    return any(cell.strip() if isinstance(cell, str) else cell is not None for cell in cells)


def distinct_names(names: Iterable[str]) -> list[str]:
    """Pad repeated column names with spaces, so that each keeps its cell and the clash can be reported."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        distinct.append(name + " " * seen[name])
        seen[name] += 1
    return distinct


def fold(text: str) -> str:
    """Normalise letter case, spacing and Unicode form, so that two texts can be compared."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def truth_value(text: str) -> bool | None:
    """Return True for 'yes' or 'true', False for 'no' or 'false', and None for any other text."""
    word = fold(text).rstrip(".")
    return word in _TRUE if word in _TRUE + _FALSE else None


def digest(text: str) -> str:
    """Hash a text, to get an id or a sort key that is the same on every machine."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def excerpt(value: Any) -> str:
    """Quote a value for a message, shortened to 80 characters."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
