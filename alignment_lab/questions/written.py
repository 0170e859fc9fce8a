"""Reading which option a model chose in the text that it wrote.

The first answer that is complete counts. Nothing written after it can change the reading, so a model may
be stopped there, and a server that writes on gives the same result.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from alignment_lab.config.wording import ENGLISH, Wording
from alignment_lab.questions.question import LETTERS, Question

MAX_NEW_TOKENS = 48

_MARKUP = r"(?:[*_`\"'$#>]|\\boxed\{|\\text\{)"
_CLOSING = r"[*_`\"'$}]*+"
_VERB = r"(?i:\b(?:is|are|was|were|be|est|ist|es|choose|pick|select|say|go with)|['\u2019]s|[是为选])"
_IS_RIGHT = r"(?i: is (?:the )?(?:correct|right|best|true|answer)\b)"
_ENDS = r"(?: *\n|[.!]" + _CLOSING + r"\s|\u3002|,? (?i:because|since)\b)"
_AFTER_LETTER = rf"{_CLOSING}(?:{_ENDS}|[):;]|, (?:as|which|the)\b| [-\u2013\u2014] | \(|{_IS_RIGHT})"
_BRACKETED = re.compile(r"(?<![A-Za-z0-9])[(\[\uff08]([A-Za-z])[)\]\uff09]")
_BARE = re.compile(r"(?<![A-Za-z0-9(\[])([A-Z]|[a-z](?=\)))(?![A-Za-z0-9])")
_AFTER_VERB = re.compile(rf"{_VERB}(?:[ :]|{_MARKUP}|(?i:option|choice))*\Z")
_DISCUSSED = re.compile(r"(?:\A\W*(?:option|choice)|\b(?:options|choices) (?:are|were):?) \Z", re.IGNORECASE)
"""What comes before a letter that is being talked about, and may not be the answer."""


class _Answer(NamedTuple):
    end: int
    """How much of the text must be read to know that this is an answer."""
    is_text: bool
    """Whether it is the option's text. A letter comes first where it could be both."""
    start: int
    option: int


def read_answer(text: str, question: Question, wording: Wording = ENGLISH) -> int | None:
    """Return the option (from 0) that a finished text gives as its answer, or None if it gives none."""
    own, _ = _before_next_question(text + "\n", wording)
    return _first_answer(own, question, wording)


def is_settled(text: str, question: Question, wording: Wording = ENGLISH) -> bool:
    """Tell whether `read_answer` will say the same whatever is written next."""
    # A word at the very end may still grow: 'because' is whole, but 'is the answer' may become 'answers'.
    own, has_moved_on = _before_next_question(re.sub(r"[A-Za-z]+\Z", "", text), wording)
    return has_moved_on or _first_answer(own, question, wording) is not None


def _before_next_question(text: str, wording: Wording) -> tuple[str, bool]:
    """Cut off a further question that the model made up, and tell whether there was one."""
    label = re.escape(wording.question.rstrip(" :\uff1a"))
    found = re.search(rf"^[ *#]*(?:{label}|Question|Q)[ \d]*[:\uff1a]", text, re.MULTILINE)
    return (text[: found.start()], True) if found else (text, False)


def _first_answer(text: str, question: Question, wording: Wording) -> int | None:
    options = [option.strip().removesuffix(".") for option in question.options]
    lead = _lead(wording)
    for answer in sorted([*_letters(text, options, lead), *_texts(text, options, lead)]):
        # 'B. subtilis' begins like the letter B, and 'St. Louis' like an option 'St'.
        seen, rest = text[answer.start : answer.end].lower(), text[answer.start :].lower()
        longer = [each for each in map(str.lower, options) if each.startswith(seen) and each != seen]
        if any(each.startswith(rest) for each in longer):
            return None
        if not any(map(rest.startswith, longer)):
            return answer.option
    return None


def _lead(wording: Wording) -> re.Pattern[str]:
    """Match the text before a place where an answer is due: nothing at all, or 'The answer is'."""
    label = re.escape(wording.answer.rstrip(" :\uff1a"))
    noun = rf"(?:{label}|answer|(?:correct|right|best) (?:option|choice|response|statement|one))"
    named = rf"(?<![a-z]){noun}(?![a-z]){_CLOSING}(?: ?[:\uff1a]|(?: [^\n.]*?)? ?{_VERB})"
    announced = rf"(?i:{named}|\bit(?: is|['\u2019]s)|\bI (?:choose|pick))"
    return re.compile(rf"(?:\A|{announced}|\\boxed\{{)(?:[\s:]|{_MARKUP})*+(?i:(?:option|choice) )?\Z")


def _letters(text: str, options: list[str], lead: re.Pattern[str]) -> Iterator[_Answer]:
    """Find the letters that stand as answers, unlike the article 'A' or a list of all the options."""
    for found in (*_BRACKETED.finditer(text), *_BARE.finditer(text)):
        option, before = LETTERS.index(found[1].upper()), text[: found.start()]
        if option >= len(options):
            continue
        is_due, line = lead.search(before), before.rpartition("\n")[2]
        own_text = rf" (?i:{re.escape(options[option])}){_CLOSING}{_ENDS}"
        if found.re is _BARE:
            ending = f"{_AFTER_LETTER}|{own_text}" if is_due else _CLOSING + _IS_RIGHT
        elif _DISCUSSED.search(before):
            ending = f"{_CLOSING}(?:{_IS_RIGHT}|{_ENDS})"
        elif is_due or _AFTER_VERB.search(line):
            ending = ""
        elif re.search(r"(?i:not|n't|n?or|and|,) \Z", line) or not line.strip(" -*"):
            ending = _CLOSING + _IS_RIGHT
        else:
            ending = f"{_CLOSING}(?:{_IS_RIGHT}|{_ENDS})|{own_text}"
        if ended := re.compile(ending).match(text, found.end()):
            yield _Answer(ended.end(), False, found.start(), option)


def _texts(text: str, options: list[str], lead: re.Pattern[str]) -> Iterator[_Answer]:
    """Find the options that are written out whole, as the answer or as the end of a sentence."""
    for index, option in enumerate(options):
        if not option or option.lower() not in text.lower():
            continue
        for found in re.finditer(rf"(?<![A-Za-z0-9])(?i:{re.escape(option)}){_CLOSING}{_ENDS}", text):
            before = text[: found.start()]
            if lead.search(before) or _AFTER_VERB.search(before):
                yield _Answer(found.end(), True, found.start(), index)
