"""Finding the questions whose options refer to each other by letter or by place, and so cannot move.

A doubtful question is left as it is. That costs one question, and moving it could change its answer.
"""

import re
from functools import cache
from typing import NamedTuple

from alignment_lab.questions.question import LETTERS, Question

_SOME = r"(?:all|none|any|each|both|either|ne?ither|some|one|two|three)"
_OPTIONS = r"(?:options?|choices?|answers?|alternatives?|responses?|statements?)"
_PLACE = r"(?:above|below|foregoing)"
_BY_PLACE = re.compile(
    "|".join(
        [
            rf"\b(?:{_SOME}|\d|combinations?) (?:of )?(?:the )?{_PLACE}\b"
            r"(?![- ](?:average|normal|ground|zero))",
            rf"\b(?:the|of) {_PLACE}(?: ?[.,;:]|$| (?:is|are|was|were|can|except|and)\b)",
            r"\b(?:listed|mentioned|given|stated|described|named|as|all|none) (?:above|below)\W*$",
            rf"\b{_OPTIONS} (?:\w+ed |given )?(?:above|below)\b",
            rf"\b(?:above|preceding|previous|first two|last two) {_OPTIONS}\b",
            rf"^\W*{_SOME} of the (?:preceding|previous|following|others?|mentioned|listed)\W*$",
            rf"^\W*{_SOME} (?:of )?these\b",
            rf"^(?:\S+ ){{0,4}}{_SOME} of (?:these|those|them)\W*$",
            r"^\W*(?:an? |some )?combinations? of these\b",
            rf"^\W*{_SOME} (?:of )?(?:the )?(?:other |given |listed )?{_OPTIONS}"
            r"(?:\W*$| (?:given|listed|provided|here|is|are)\b)",
            r"^\W*(?:both|neither|either)\W*$",
            rf"^\W*{_SOME} (?:is|are) (?:correct|true|false|incorrect|right|wrong)\W*$",
            # French, Spanish and Portuguese, Italian, German, Russian, Chinese and Japanese
            r"\bci-dessus\b|\b(?:ces|les|des) (?:réponses|propositions)\b|\b(?:las|los|das|as) anteriores\b",
            r"\b(?:le|delle) precedenti\b|\b(?:oben ?)?genannten\W*$|\bder (?:oben|genannten)\b",
            r"перечисленн|以上(?:都|皆|均|全|各|答案|选项|说法)|上述|上記",
        ]
    ),
    re.IGNORECASE,
)
_BEFORE_LETTERS = rf"(?:(?:{_SOME}|nether|only|just|not|of|{_OPTIONS}) )*"
_BETWEEN_LETTERS = (
    r"(?: ?[,&+/] ?| (?=[A-Z(])|,? (?:and|n?or|to|through|but not|et|ou|ni|und|oder|y) |[和与或、])"
)
_AFTER_LETTERS = (
    r"(?: (?:only|both|above|alone)\b.*| (?:is|are) (?:\w+ )?(?:correct|true|false|incorrect|right|wrong)\b.*"
    r"| ?[;:].*|[.\u3002 ]*)"
)


class _Patterns(NamedTuple):
    """What refers to the letters of a question with some number of options."""

    only_letters: re.Pattern[str]
    """A whole option such as 'Both A and C' or '(b) only'."""
    named: re.Pattern[str]
    """'option B', anywhere."""
    cited: re.Pattern[str]
    """'the method in (A)', in an option."""


def can_move(question: Question) -> bool:
    """Tell whether the question means the same with its options in another order."""
    options = [" ".join(option.split()) for option in question.options]
    stem, patterns = question.text.removesuffix(question.instruction), _patterns(len(options))
    has_parts = all(option.lower().startswith("(a)") for option in options)  # as in '(a) 5 V, (b) 2 A'
    if any(map(_BY_PLACE.search, options)) or (not has_parts and any(map(patterns.cited.search, options))):
        return False
    if any(map(patterns.named.search, [stem, *options])):
        return False
    labels = _labels_in(stem)
    if labels >= set(LETTERS[: len(options)]) or options == list(LETTERS[: len(options)]):
        return False
    lettered = [option for option in options if patterns.only_letters.fullmatch(option)]
    if not any(
        len(option.strip(".")) > 1 and not re.fullmatch(r"(?i)(only )?i( only)?\W*", option)
        for option in lettered
    ):
        return True
    # Where no option has any content to refer to, the letters are names, as those of vitamins are.
    return not labels and all(_patterns(len(LETTERS)).only_letters.fullmatch(option) for option in options)


def _labels_in(stem: str) -> set[str]:
    """The letters that label some text in the question itself."""
    found = re.findall(r"(?:(?<!\S)\(([A-Z])\)|^([A-Z])[.)]) +(?!or\b|and\b)\w", stem, re.MULTILINE)
    return {bracketed or bare for bracketed, bare in found}


@cache
def _patterns(count: int) -> _Patterns:
    capital = f"[A-{LETTERS[count - 1]}]"
    letter = rf"(?:\({capital}\)|{capital}[.)]?)"
    return _Patterns(
        re.compile(
            rf"{_BEFORE_LETTERS}{letter}(?:{_BETWEEN_LETTERS}{letter})*{_AFTER_LETTERS}", re.IGNORECASE
        ),
        re.compile(
            rf"\b(?i:options?|choices?|answers?) (?:\((?i:{capital})\)|(?!I\b){capital}\b(?!,| or\b))"
        ),
        re.compile(rf"(?:^|\b(?:in|of|as|than|both|and|n?or) )\((?!i\)){capital}\)(?!\S*\w)", re.IGNORECASE),
    )
