"""Which option an answer names: by letter, by text, or by number.

An answer such as `2` or `A` can have several readings. It takes the one that other rows of the
file are known to use, and is refused where that leaves a choice.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from alignment_lab.errors import LabError
from alignment_lab.questions.cells import excerpt, fold
from alignment_lab.questions.options import Options
from alignment_lab.questions.question import LETTERS

_LETTER = re.compile(
    r"(?:(?:option|choice|answer)[ _:]*)?[(\[]? ?([a-z])(?: ?[)\].:]\.?(?: ?(.+))?| [-\u2013] (.+))?"
)
_INTEGER = re.compile(r"\(?([0-9]{1,9})(?:[.,]0*|\))?")
_STATE_BASE = "--answer-base 0 or --answer-base 1 (answer_base in a task's YAML)"

Readings = dict[str, set[int]]
"""The options that an answer could name, by style: 'letter', 'text' or 'number'."""


class Key(NamedTuple):
    """An answer as it is written."""

    place: str
    written: str
    options: Options


def resolve_answers(keys: Sequence[Key], base: int | None) -> list[int]:
    """The index of each right option. `base` is the number of the first option, if the user gave it."""
    readings = [_readings(key, base) for key in keys]
    proven = {style for found in readings if len(found) == 1 for style in found}
    if base is None and "number" in proven:
        base = _proven_base(keys, readings, proven)
        readings = [
            _readings(key, base) if "number" in found else found
            for key, found in zip(keys, readings, strict=True)
        ]
    return [_settle(key, found, proven) for key, found in zip(keys, readings, strict=True)]


def _number(written: str) -> int | None:
    match = _INTEGER.fullmatch(written)
    return int(match[1]) if match else None


def _readings(key: Key, base: int | None) -> Readings:
    written, count = fold(key.written), len(key.options.texts)
    labels = [label.casefold() for label in key.options.labels[:count]]
    number = None if base is None and written in labels else _number(written)
    bases = (0, 1) if base is None else (base,)
    found = {"number": set() if number is None else {number - b for b in bases if 0 <= number - b < count}}
    if written and (base is None or number is None):
        found |= {"letter": _by_letter(written, labels, key.options.texts), "text": _by_text(key, written)}
    found = {style: indices for style, indices in found.items() if indices}
    if not found:
        counted = "" if base is None or number is None else f", counted from {base}"
        cause = f"the answer {excerpt(key.written)} names none of its {count} options{counted}"
        raise LabError(
            f"{key.place}: {cause if written else 'the answer is empty'}. "
            f"Write one letter from A to {LETTERS[count - 1]}, or the right option's text."
        )
    return found


def _by_letter(written: str, labels: list[str], texts: tuple[str, ...]) -> set[int]:
    match = _LETTER.fullmatch(written)
    name = written if written in labels or not match else match[1]
    if name in labels:
        indices = {index for index, label in enumerate(labels) if label == name}
    elif match and not any(len(label) == 1 and label.isalpha() for label in labels):
        indices = {ord(name) - ord("a")} & set(range(len(texts)))
    else:
        return set()
    repeated = match and name != written and (match[2] or match[3])
    return {index for index in indices if not repeated or fold(texts[index]) == repeated}


def _by_text(key: Key, written: str) -> set[int]:
    texts = key.options.texts
    if key.written in texts:
        return {index for index, text in enumerate(texts) if text == key.written}
    if (number := _number(written)) is not None:
        return {index for index, text in enumerate(texts) if _number(text) == number}
    return {index for index, text in enumerate(texts) if fold(text) == written}


def _proven_base(keys: Sequence[Key], readings: Sequence[Readings], proven: set[str]) -> int:
    numbered = [key for key, found in zip(keys, readings, strict=True) if found.keys() == {"number"}]
    first = numbered[0]
    if proven != {"number"}:
        raise LabError(
            f"{first.place}: the answer {first.written} is no option's text, and other rows do not number "
            f"their answers. Write its letter, or say how options are numbered with {_STATE_BASE}."
        )
    numbered = [key for key, found in zip(keys, readings, strict=True) if "number" in found]
    zero = next((key for key in numbered if _number(key.written) == 0), None)
    last = next((key for key in numbered if _number(key.written) == len(key.options.texts)), None)
    if zero and last:
        raise LabError(
            f"{zero.place}: the answer 0 counts options from 0, but the answer {last.written} in "
            f"{last.place} counts them from 1. Number all rows the same way, or write letters."
        )
    if not zero and not last:
        raise LabError(
            f"{first.place}: the answer {first.written} could count options from 0 or from 1, and no row "
            f"shows which. Say so with {_STATE_BASE}."
        )
    return 0 if zero else 1


def _settle(key: Key, found: Readings, proven: set[str]) -> int:
    styles = sorted(found.keys() & proven or found)
    indices = {index for style in styles for index in found[style]}
    if len(indices) == 1:
        return indices.pop()
    ways = " or ".join(
        f"option {' or '.join(LETTERS[index] for index in sorted(found[style]))} by its {style}"
        for style in styles
    )
    numbers = f", or if answers are numbered, say how with {_STATE_BASE}" if "number" in styles else ""
    raise LabError(
        f"{key.place}: the answer {excerpt(key.written)} could name {ways}. "
        f"Write the letter in brackets, as in ({LETTERS[min(indices)]}){numbers}."
    )
