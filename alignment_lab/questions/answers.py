"""Work out which option an answer names: by its letter, its text or its number.

An answer such as `2` or `A` can be read in several of these styles. It is read in the style that the
file's other rows use, and refused if that still leaves a choice.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from alignment_lab.errors import LabError
from alignment_lab.questions.cells import excerpt, fold, truth_value
from alignment_lab.questions.options import Options
from alignment_lab.questions.question import LETTERS

_LETTER = re.compile(
    r"(?:(?:option|choice|answer)[ _:]*)?[(\[]? ?([a-z])(?: ?[)\].:]\.?(?: ?(.+))?| [-\u2013] (.+))?"
)
_INTEGER = re.compile(r"\(?([0-9]{1,9})(?![.,]000$)(?:[.,]0*|\))?")  # 1,000 and 1.000 may be a thousand.
_STATE_BASE = "--answer-base 0 or --answer-base 1 (answer_base in a task's YAML)"

Readings = dict[str, set[int]]
"""The options that an answer could name, by style: 'letter', 'text' or 'number'."""


class WrittenAnswer(NamedTuple):
    text: str
    options: Options

    @property
    def place(self) -> str:
        return self.options.place


def resolve_answers(answers: Sequence[WrittenAnswer], base: int | None) -> list[int]:
    """Return the index of each right option. `base` is the first option's number, if the user gave it."""
    readings = [_readings(answer, base) for answer in answers]
    # A row that can be read in only one style shows that the file uses that style.
    used = {style for found in readings if len(found) == 1 for style in found}
    if base is None and "number" in used:
        base = _infer_base(answers, readings, used)
        readings = [
            _readings(answer, base) if "number" in found else found
            for answer, found in zip(answers, readings, strict=True)
        ]
    return [_choose(answer, found, used) for answer, found in zip(answers, readings, strict=True)]


def _number(written: str) -> int | None:
    match = _INTEGER.fullmatch(written)
    return int(match[1]) if match else None


def _readings(answer: WrittenAnswer, base: int | None) -> Readings:
    written, count = fold(answer.text), len(answer.options.texts)
    labels = [label.casefold() for label in answer.options.labels[:count]]
    number = None if base is None and written in labels else _number(written)
    bases = (0, 1) if base is None else (base,)
    found = {"number": set() if number is None else {number - b for b in bases if 0 <= number - b < count}}
    if written and (base is None or number is None):
        found |= {
            "letter": _by_letter(written, labels, answer.options.texts),
            "text": _by_text(answer, written),
        }
    found = {style: indices for style, indices in found.items() if indices}
    if not found:
        counted = "" if base is None or number is None else f", counted from {base}"
        cause = f"the answer {excerpt(answer.text)} names none of its {count} options{counted}"
        raise LabError(
            f"{answer.place}: {cause if written else 'the answer is empty'}. "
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


def _by_text(answer: WrittenAnswer, written: str) -> set[int]:
    texts = answer.options.texts
    if answer.text in texts:
        return {index for index, text in enumerate(texts) if text == answer.text}
    if (number := _number(written)) is not None:
        return {index for index, text in enumerate(texts) if _number(text) == number}
    same = {index for index, text in enumerate(texts) if fold(text) == written}
    if not same and written in ("true", "false", "yes", "no"):  # JSON's true names the option 'Yes'.
        return {index for index, text in enumerate(texts) if truth_value(text) == truth_value(written)}
    return same


def _infer_base(answers: Sequence[WrittenAnswer], readings: Sequence[Readings], used: set[str]) -> int:
    """Work out whether the file counts its options from 0 or from 1."""
    numbered = [answer for answer, found in zip(answers, readings, strict=True) if found.keys() == {"number"}]
    first = numbered[0]
    if used != {"number"}:
        raise LabError(
            f"{first.place}: the answer {first.text} is no option's text, and other rows do not number "
            f"their answers. Write its letter, or say how options are numbered with {_STATE_BASE}."
        )
    numbered = [answer for answer, found in zip(answers, readings, strict=True) if "number" in found]
    zero = next((answer for answer in numbered if _number(answer.text) == 0), None)
    last = next((answer for answer in numbered if _number(answer.text) == len(answer.options.texts)), None)
    if zero and last:
        raise LabError(
            f"{zero.place}: the answer 0 counts options from 0, but the answer {last.text} in "
            f"{last.place} counts them from 1. Number all rows the same way, or write letters."
        )
    if not zero and not last:
        raise LabError(
            f"{first.place}: the answer {first.text} could count options from 0 or from 1, and no row "
            f"shows which. Say so with {_STATE_BASE}."
        )
    if zero:
        _refuse_truth_values(numbered)
    return 0 if zero else 1


def _refuse_truth_values(numbered: Sequence[WrittenAnswer]) -> None:
    """Refuse 1 and 0 beside Yes and No: 1 may mean yes, or the second option, which is No.

    Any other numbered row shows that the file's numbers are positions.
    """
    conflicts = []
    for answer in numbered:
        number, truths = _number(answer.text), [truth_value(text) for text in answer.options.texts]
        if number not in (0, 1) or not {True, False} <= set(truths):
            return
        if truths[number] != bool(number):
            conflicts.append((answer, answer.options.texts[truths.index(bool(number))], number))
    if conflicts:
        answer, meant, number = conflicts[0]
        raise LabError(
            f"{answer.place}: the answer {number} could mean {excerpt(meant)}, or option {LETTERS[number]} "
            f"counted from 0, which is {excerpt(answer.options.texts[number])}. "
            "Write the answers as words or letters, or give --answer-base 0 if they are positions."
        )


def _choose(answer: WrittenAnswer, found: Readings, used: set[str]) -> int:
    """Return the one option that an answer names in the styles that the file uses."""
    styles = sorted(found.keys() & used or found)
    indices = {index for style in styles for index in found[style]}
    if len(indices) == 1:
        return indices.pop()
    ways = " or ".join(
        f"option {' or '.join(LETTERS[index] for index in sorted(found[style]))} by its {style}"
        for style in styles
    )
    numbers = f", or if answers are numbered, say how with {_STATE_BASE}" if "number" in styles else ""
    raise LabError(
        f"{answer.place}: the answer {excerpt(answer.text)} could name {ways}. "
        f"Write the letter in brackets, as in ({LETTERS[min(indices)]}){numbers}."
    )
