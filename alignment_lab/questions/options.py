"""The options of each row of a user's file, from several columns or from one."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from alignment_lab.errors import LabError
from alignment_lab.questions.cells import cell_text, excerpt
from alignment_lab.questions.question import LETTERS

_SEPARATORS = ("\n", "|", ";")
_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[-+.\w]++"""
_PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM})(?:\s*+,\s*+|\s++|(?=\])))*+\]")


class Options(NamedTuple):
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()
    """What the file calls each option, where it says so."""


def is_joined(cell: Any) -> bool:
    """Whether a `choices` cell is plain text, such as 'red | green', and not a list."""
    return isinstance(cell, str) and bool(cell.strip()) and _parsed(cell.strip()) is None


def find_separator(cells: Sequence[tuple[str, str]]) -> str:
    """What joins the options in these (place, text) cells.

    An option may itself hold a separator, which would shift the answer, so every row must
    come apart into the same number of options.
    """
    place, first = cells[0]
    present = [mark for mark in _SEPARATORS if all(mark in text.strip() for _, text in cells)]
    remedy = 'Write them as a list, such as ["red", "green"], or in columns A, B, ...'
    if len(present) != 1:
        raise LabError(f"{place}: it is not clear where the options in {excerpt(first)} part. {remedy}")
    mark = present[0]
    for place, text in cells:
        if text.strip().count(mark) != first.strip().count(mark):
            raise LabError(
                f"{place}: {mark!r} parts {excerpt(text)} into another number of options than in the "
                f"first row, so it may be part of an option. {remedy}"
            )
    return mark


def from_columns(names: Sequence[str], cells: Sequence[Any], place: str) -> Options:
    labels = tuple(name if len(name) > 1 and not name.isdigit() else "" for name in names)
    return Options(_checked(cells, place), labels)


def from_cell(cell: Any, separator: str, place: str) -> Options:
    if isinstance(cell, str) and cell.strip():
        parsed = _parsed(cell.strip())
        cell = cell.strip().split(separator) if parsed is None else parsed
    if not isinstance(cell, list | dict):
        cell = [cell]
    texts, labels = _texts_and_labels(cell)
    if labels and len(labels) != len(texts):
        raise LabError(f"{place} has {len(texts)} options but {len(labels)} labels. Give each option one.")
    return Options(_checked(texts, place), tuple(cell_text(label, place) for label in labels))


def _texts_and_labels(cell: list[Any] | dict[str, Any]) -> tuple[list[Any], list[Any]]:
    if isinstance(cell, list):
        if all(isinstance(item, dict) and item.keys() == {"text", "label"} for item in cell):
            return [item["text"] for item in cell], [item["label"] for item in cell]
        return cell, []
    if isinstance(cell.get("text"), list) and isinstance(cell.get("label"), list):
        return cell["text"], cell["label"]
    # The keys of an object have no order, so letters are put in theirs.
    labels = sorted(cell, key=str.lower) if all(len(key) == 1 for key in cell) else list(cell)
    return [cell[label] for label in labels], labels


def _parsed(text: str) -> Any:
    """A list or object written into one cell as JSON, or as Python or NumPy print a list."""
    if not text.startswith(("[", "{")):
        return None
    try:
        return json.loads(text, parse_float=str, parse_int=str)
    except (ValueError, RecursionError):
        if not _PRINTED_LIST.fullmatch(text):
            return None
    items = re.findall(_ITEM, text)
    bare = [item for item in items if item[0] not in "'\""]
    if not all(re.fullmatch(r"[-+]?\d[\d.]*|True|False", item) for item in bare):
        return None
    try:
        with warnings.catch_warnings(action="error"):
            return [item if item in bare else ast.literal_eval(item) for item in items]
    except (SyntaxError, ValueError):
        return None


def _checked(cells: Sequence[Any], place: str) -> tuple[str, ...]:
    texts = [cell_text(cell, place) for cell in cells]
    while texts and not texts[-1]:
        texts.pop()
    if not 2 <= len(texts) <= len(LETTERS):
        raise LabError(
            f"{place} has {len(texts)} option{'' if len(texts) == 1 else 's'}. "
            f"Give it from 2 to {len(LETTERS)}, or remove the row if it is not a question."
        )
    if "" in texts:
        raise LabError(
            f"{place}: option {LETTERS[texts.index('')]} is empty but a later one is not. "
            "Fill it in, or move the later options up and correct the answer."
        )
    return tuple(texts)
