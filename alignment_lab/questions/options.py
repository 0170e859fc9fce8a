"""Read each row's options, from several columns or from one."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from alignment_lab.errors import LabError
from alignment_lab.questions.cells import Row, cell_text, digest, excerpt, fold
from alignment_lab.questions.columns import (
    SCORE_COLUMNS,
    Columns,
    holds_wrong_answers,
    no_options_error,
    plain,
)
from alignment_lab.questions.question import LETTERS

_SEPARATORS = ("\n", "|", ";")
_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[-+.\w]++"""
_PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM})(?:\s*+,\s*+|\s++|(?=\])))*+\]")
_SCORE = re.compile(r"[01](?:\.0*)?|0\.\d+")
_LABEL = re.compile(r"(?:option|choice|answer)?(?:[a-z]|[0-9])")
_IMPLIED_OPTIONS = (("Yes", "No"), ("True", "False"))


@dataclass(frozen=True, slots=True)
class Options:
    """One row's options, in the order of the file."""

    place: str
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()
    """What the file calls each option, where it says so."""
    scores: tuple[float, ...] = ()
    """1 for the right option and 0 for the others, where the options themselves say which is right."""

    @property
    def shuffle(self) -> bool:
        """Whether the order could give the answer away: such files usually put the right option first."""
        return bool(self.scores)

    def right_by_score(self) -> int:
        if [score for score in self.scores if score] != [1]:
            raise LabError(
                f"{self.place}: the options' scores are {', '.join(f'{x:g}' for x in self.scores)}. "
                "Give exactly one option the score 1, and the others 0."
            )
        return self.scores.index(1)


def read_options(rows: Sequence[Row], columns: Sequence[Columns]) -> list[Options]:
    """Read the options of all rows together, because a separator must hold for the whole file."""
    joined = [
        (row.place, row.cells[name])
        for row, found in zip(rows, columns, strict=True)
        for name in _list_columns(found)
        if _is_joined(row.cells[name])
    ]
    separator = _find_separator(joined) if joined else ""
    return [_row_options(row, found, separator) for row, found in zip(rows, columns, strict=True)]


def shuffled_order(question: str, options: Sequence[str]) -> list[int]:
    """Return a random order that depends only on the texts, and so not on which option is right."""
    indices = range(len(options))
    if sorted(map(plain, options)) == list(LETTERS[: len(options)].lower()):
        # Options that are bare letters refer to a list in the question, so option A must stay 'A'.
        return sorted(indices, key=lambda index: plain(options[index]))
    return sorted(indices, key=lambda index: digest(f"{question}\n{options[index]}"))


def _row_options(row: Row, found: Columns, separator: str) -> Options:
    if found.unnamed is not None and (stray := cell_text(row.cells[found.unnamed], row.place)):
        raise LabError(
            f"{row.place}: {excerpt(stray)} follows the options in a column without a name. "
            "Name that column: with the next letter if it holds an option."
        )
    if not found.options:
        return _yes_and_no(row, found)
    if found.right:
        return _right_and_wrong(row, found, found.right, separator)
    if len(found.options) == 1:
        return _from_cell(row, found.options[0], separator)
    # With the columns B, C and D, the answer B names the first option, and not the second.
    own = LETTERS[: len(found.options)]
    moved = any(name.upper() in set(own) - {letter} for name, letter in zip(found.options, own, strict=False))
    labels = tuple(name if (len(name) > 1 or moved) and not name.isdigit() else "" for name in found.options)
    return Options(row.place, _checked([row.cells[name] for name in found.options], row.place), labels)


def _yes_and_no(row: Row, found: Columns) -> Options:
    """Supply the options of a row that has none but is answered with yes or no, as in BoolQ."""
    answer = fold(cell_text(row.cells.get(found.answer or ""), row.place))
    for pair in _IMPLIED_OPTIONS:
        if answer in map(fold, pair):
            return Options(row.place, pair)
    raise no_options_error(row.cells, row.place)


def _right_and_wrong(row: Row, found: Columns, right_column: str, separator: str) -> Options:
    if not cell_text(row.cells[right_column], row.place):
        raise LabError(f"{row.place}: the right answer is empty. Fill it in or remove the row.")
    texts, scores = [], []
    for name in found.options:
        cell = _unpacked(row.cells[name], separator) if name in _list_columns(found) else row.cells[name]
        for each in cell if isinstance(cell, list) else [cell]:
            if text := cell_text(each, row.place):
                texts.append(text)
                scores.append(float(name == right_column))
    return Options(row.place, _checked(texts, row.place), scores=tuple(scores))


def _from_cell(row: Row, column: str, separator: str) -> Options:
    place, cell = row.place, _unpacked(row.cells[column], separator)
    if isinstance(cell, dict) and (scored := _scored(cell, plain(column) in SCORE_COLUMNS, place)):
        return scored
    texts, labels = _texts_and_labels(cell)
    if labels and len(labels) != len(texts):
        raise LabError(f"{place} has {len(texts)} options but {len(labels)} labels. Give each option one.")
    return Options(place, _checked(texts, place), tuple(cell_text(label, place) for label in labels))


def _scored(cell: dict[str, Any], expected: bool, place: str) -> Options | None:
    """Read {"anvil": 0, "cork": 1}. Unless scores are `expected`, {"A": 0, "B": 1} is two numbers."""
    if isinstance(cell.get("choices"), list) and isinstance(
        cell.get("labels"), list
    ):  # TruthfulQA on the hub
        texts, values, expected = cell["choices"], cell["labels"], True
    else:
        # Arrow gives every row the keys of all rows, with None for those that are not its own.
        texts = [key for key, value in cell.items() if value is not None]
        values = [cell[key] for key in texts]
    scores = [str(int(value) if isinstance(value, bool) else value) for value in values]
    valid = len(scores) == len(texts) and all(map(_SCORE.fullmatch, scores))
    if expected and not valid:
        raise LabError(f"{place}: {excerpt(cell)} does not give each option a score of 0 or 1. Correct it.")
    if not expected and (not valid or all(_LABEL.fullmatch(plain(key)) for key in texts)):
        return None
    options = _checked(texts, place)
    return Options(place, options, scores=tuple(map(float, scores[: len(options)])))


def _texts_and_labels(cell: list[Any] | dict[str, Any]) -> tuple[list[Any], list[Any]]:
    if isinstance(cell, list):
        for text, label in (("text", "label"), ("value", "key")):  # As in ARC, and as in MedQA.
            if all(isinstance(item, dict) and item.keys() >= {text, label} for item in cell):
                return [item[text] for item in cell], [item[label] for item in cell]
        return cell, []
    if isinstance(cell.get("text"), list) and isinstance(cell.get("label"), list):
        return cell["text"], cell["label"]
    # The keys of an object have no order, so letters are sorted.
    labels = sorted(cell, key=str.lower) if all(len(key) == 1 for key in cell) else list(cell)
    return [cell[label] for label in labels], labels


def _list_columns(found: Columns) -> Sequence[str]:
    """Return the columns that hold several options in each cell."""
    if found.right:
        return [name for name in found.options if holds_wrong_answers(name)]
    return found.options if len(found.options) == 1 else ()


def _is_joined(cell: Any) -> bool:
    """Whether a cell is plain text, such as 'red | green', and not a list."""
    return isinstance(cell, str) and bool(cell.strip()) and _parsed(cell.strip()) is None


def _find_separator(cells: Sequence[tuple[str, str]]) -> str:
    """Find the character that joins the options in these (place, text) cells.

    An option may itself hold a separator, which would shift the answer, so every row must
    split into the same number of options.
    """
    place, first = cells[0]
    present = [mark for mark in _SEPARATORS if all(mark in text.strip() for _, text in cells)]
    remedy = 'Write them as a list, such as ["red", "green"], or give each option a column.'
    if len(present) != 1:
        raise LabError(f"{place}: it is not clear how to split {excerpt(first)} into options. {remedy}")
    mark = present[0]
    for place, text in cells:
        if text.strip().count(mark) != first.strip().count(mark):
            raise LabError(
                f"{place}: {mark!r} splits {excerpt(text)} into another number of options than in the "
                f"first row, so it may be part of an option. {remedy}"
            )
    return mark


def _unpacked(cell: Any, separator: str) -> list[Any] | dict[str, Any]:
    """Return the list or the object that a cell holds, also where it is written as text."""
    if isinstance(cell, str) and cell.strip():
        parsed = _parsed(cell.strip())
        return cell.strip().split(separator) if parsed is None else parsed
    return cell if isinstance(cell, list | dict) else [cell]


def _parsed(text: str) -> Any:
    """Parse JSON, or a list as Python or NumPy print one. Return None for any other text."""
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
    """Drop empty options at the end, and refuse too few, too many or a gap."""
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
