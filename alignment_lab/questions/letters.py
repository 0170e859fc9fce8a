"""Remove the letters that options carry, as in 'A) six', so that the prompt does not letter them twice.

'A. Lincoln' and 'B. subtilis' look the same, and '(a) only' may refer to a statement in the question.
Such rows lose their letters only in a file whose other rows are lettered too.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from alignment_lab.errors import LabError
from alignment_lab.questions.cells import truth_value
from alignment_lab.questions.options import Options
from alignment_lab.questions.question import LETTERS

_LETTERED = re.compile(r"([(\[]?)([A-Za-z])( ?[)\]][.:]?+|[.:]| [-\u2013] )\s*+(.+)", re.DOTALL)
_NAME = re.compile(r"[^\W\d]\D*")
_MAX_WORDS_IN_NAME = 3


class _Lettering(NamedTuple):
    letters: str
    """In capitals, in the order of the options."""
    first_label: str
    """As it is written, such as '(a)'."""
    texts: tuple[str, ...]
    """The options without their letters."""


def without_letters(rows: Sequence[Options], questions: Sequence[str]) -> list[Options]:
    """Remove the options' own letters in those rows of a file where they clearly are labels."""
    letterings = [_lettering(row.texts) for row in rows]
    in_order = [each for each in letterings if each and LETTERS.startswith(each.letters)]
    lettered_file = 2 * len(in_order) > len(rows) and len({each.texts for each in in_order}) > 1
    return [
        _stripped(row, found) if found and (lettered_file or _clearly_labels(found, question)) else row
        for row, found, question in zip(rows, letterings, questions, strict=True)
    ]


def _lettering(texts: Sequence[str]) -> _Lettering | None:
    """Split off the letters if each option has one of A, B, ..., all written in the same style."""
    matches = [match for text in texts if (match := _LETTERED.fullmatch(text))]
    letters = "".join(match[2] for match in matches).upper()
    styles = {(match[1], match[2].isupper(), match[3].strip()) for match in matches}
    if sorted(letters) != list(LETTERS[: len(texts)]) or len(styles) > 1:
        return None
    return _Lettering(letters, "".join(matches[0].group(1, 2, 3)), tuple(match[4] for match in matches))


def _clearly_labels(found: _Lettering, question: str) -> bool:
    """Whether one row alone shows that its letters are labels."""
    if re.search(rf"(?<!\w){re.escape(found.first_label)}", question) and not found.first_label.endswith("."):
        return False
    could_be_initials = found.first_label[0].isupper() and found.first_label[-1] in ". "
    return not could_be_initials or not all(map(_could_be_name, found.texts))


def _could_be_name(text: str) -> bool:
    return (
        bool(_NAME.fullmatch(text)) and len(text.split()) <= _MAX_WORDS_IN_NAME and truth_value(text) is None
    )


def _stripped(row: Options, found: _Lettering) -> Options:
    if LETTERS.startswith(found.letters) or row.shuffle or "".join(row.labels).upper() == found.letters:
        return replace(row, texts=found.texts)
    raise LabError(
        f"{row.place}: the options carry the letters {', '.join(found.letters)} in that order, so an answer "
        "could mean the letter or the position. Put the options in order, or remove their letters."
    )
