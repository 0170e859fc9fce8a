"""Find the columns that hold the question, the options and the answer in a user's file."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from alignment_lab.errors import LabError, suggestion
from alignment_lab.questions.cells import Row, excerpt, fold
from alignment_lab.questions.question import LETTERS

_OPTION_WORDS = ("option", "choice", "answer")
_USUAL_NAMES = {
    "question": ("question", "questions", "questiontext"),
    "passage": ("passage", "context"),
    "choices": ("choices", "options"),
    "answer": ("answer", "correctanswer", "answerkey", "correct"),
    "subject": ("subject",),
    "id": ("id",),
} | {
    letter: (
        letter.lower(),
        *(word + letter.lower() for word in _OPTION_WORDS),
        *(f"{word}{number}" for word in _OPTION_WORDS),
    )
    for number, letter in enumerate(LETTERS, 1)
}
SCORE_COLUMNS = ("targetscores", "mc1targets")
"""BIG-bench's and TruthfulQA's names for options that are given as keys with scores."""
# These count only in a file that has none of the usual names.
_OTHER_NAMES = {
    "question": ("questionstem", "stem", "query", "input"),
    "passage": (
        *("article", "paragraph", "story", "document", "premise", "scenario", "vignette", "stimulus"),
        *("background", "reading", "readingpassage", "passagetext", "florespassage", "text"),
    ),
    "choices": (*SCORE_COLUMNS, "questionchoices", "endings"),
    "answer": ("rightanswer", "bestanswer", "correctoption", "answerindex", "answeridx", "label"),
}
_RIGHT = re.compile(r"(?:correct|right|best|true)(?:answer|option|choice)?|answer")
_WRONG = re.compile(
    r"(?:(?:best)?(?:incorrect|wrong)(?:answer|option|choice)?|falseanswer|distract[oe]r)(?:\d*|[a-z])"
)
_MAX_LISTED = 30


@dataclass(frozen=True)
class Columns:
    """The file's own name for each part of a question, or None where it has no such column."""

    question: str
    options: tuple[str, ...]
    """One column an option, or one column that holds them all. Yes-or-no questions may have none."""
    right: str | None
    """The column among `options` that holds the right answer in every row."""
    answer: str | None
    """The column that says which option is right. It is never the same as `right`."""
    passage: str | None
    text: str | None
    """A column 'text', which is the passage unless it holds the whole prompt."""
    subject: str | None
    id: str | None
    unnamed: str | None
    """A column without a name right after the options. Whatever it holds may be one more option."""

    def roles(self) -> dict[str, str]:
        """Map each column that is read to what it is read as."""
        single = {role: getattr(self, role) for role in ("passage", "question", "answer", "subject", "id")}
        roles = dict.fromkeys(self.options, "options") | {name: role for role, name in single.items() if name}
        return roles | ({self.right: "right answer"} if self.right else {})


def plain(name: str) -> str:
    """Strip a column's name of letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name.strip()


def holds_wrong_answers(name: str) -> bool:
    """Whether a column has a plural name such as 'incorrect answers', and so holds several in a cell."""
    return plain(name).endswith("s") and bool(_WRONG.fullmatch(plain(name)))


def no_options_error(names: Iterable[str], place: str) -> LabError:
    return LabError(
        f"{place}: no columns 'A', 'B', ... or 'choices' among {listed(names)}. "
        "Name those that hold the options with --column choices=NAME,NAME,..."
    )


def no_column_error(role: str, names: Iterable[str], place: str) -> LabError:
    return LabError(
        f"{place}: no column '{role}' among {listed(names)}. Give the columns a header, "
        f"or name yours with --column {role}=NAME."
    )


def listed(names: Iterable[str]) -> str:
    """Quote column names for a message."""
    quoted = [excerpt(name.strip()) for name in names if name.strip()]
    more = f" and {len(quoted) - _MAX_LISTED} more" if len(quoted) > _MAX_LISTED else ""
    return ", ".join(quoted[:_MAX_LISTED]) + more


class ColumnFinder:
    """Finds columns by their usual names, or by the names that the user gave with `--column`."""

    def __init__(self, mapping: Mapping[str, str], labelled: bool) -> None:
        self._mapping = checked_mapping(mapping)
        self._labelled = labelled
        self._taken = {plain(part) for name in mapping.values() for part in (name, *name.split(","))}
        self._found: dict[tuple[tuple[str, ...], bool], Columns] = {}
        self._text_places: dict[bool, str] = {}
        """The first row in which 'text' is a passage, and the first in which it is not."""

    def is_header(self, names: Sequence[str]) -> bool:
        """Whether a row names the question's column, and also that of an option or the answer."""
        present = set(map(plain, names)) - {""}
        first_choice = plain(self._mapping.get("choices", "").split(",")[0])
        others = {
            first_choice,
            *self._spellings("choices"),
            *self._spellings("A"),
            *self._spellings("answer"),
        }
        return not present.isdisjoint(self._spellings("question")) and (
            not present.isdisjoint(others) or any(map(_WRONG.fullmatch, present))
        )

    def find(self, row: Row) -> Columns:
        without_text = self._columns(row, with_text=False)
        return (
            self._columns(row, with_text=True) if self._text_is_passage(row, without_text) else without_text
        )

    def _columns(self, row: Row, with_text: bool) -> Columns:
        key = tuple(row.cells), with_text
        if key not in self._found:
            self._found[key] = self._find(*key, row.place)
        return self._found[key]

    def _text_is_passage(self, row: Row, found: Columns) -> bool:
        """Fine-tuning sets keep the whole prompt, answer included, in a column 'text'. That is no passage."""
        if found.text is None or not (text := fold(str(row.cells[found.text] or ""))):
            return False
        is_passage = fold(str(row.cells[found.question])) not in text
        self._text_places.setdefault(is_passage, row.place)
        if len(self._text_places) > 1:
            raise LabError(
                f"{self._text_places[False]}: '{found.text}' holds the question, as a whole prompt would, "
                f"but in {self._text_places[True]} it does not. If it is a passage, give --column "
                f"passage={found.text}. To leave it out, give --column passage=."
            )
        return is_passage

    def _find(self, names: tuple[str, ...], with_text: bool, place: str) -> Columns:
        question = self._column("question", names, place)
        if question is None:
            raise no_column_error("question", names, place)
        options = self._options(names, place) or self._right_and_wrong(names, place)
        right = self._right(options)
        answer = None
        # Without option columns, only the answers can show that these are yes-or-no questions.
        if self._labelled or not options:
            # An answer column beside a right-answer column is read too, to check that the two agree.
            candidates = [name for name in names if name != right or "answer" in self._mapping]
            answer = self._column("answer", candidates, place)
        if not options and answer is None:
            raise no_options_error(names, place)
        after = names[names.index(options[-1]) + 1 :] if options else ()
        may_be_passage = "passage" not in self._mapping and "text" in self._spellings("passage")
        text = next((name for name in names if may_be_passage and plain(name) == "text"), None)
        passage = self._column("passage", [name for name in names if with_text or name != text], place)
        return Columns(
            question=question,
            options=options,
            right=right,
            answer=None if answer == right else answer,
            passage=passage,
            text=None if plain(passage or "") in _USUAL_NAMES["passage"] else text,
            subject=self._column("subject", names, place),
            id=self._column("id", names, place),
            unnamed=after[0] if after and not after[0].strip() else None,
        )

    def _spellings(self, role: str) -> list[str]:
        if role in self._mapping:
            return [plain(self._mapping[role])]
        return [name for name in _USUAL_NAMES[role] + _OTHER_NAMES.get(role, ()) if name not in self._taken]

    def _column(self, role: str, names: Sequence[str], place: str) -> str | None:
        if role in self._mapping:
            return _named(self._mapping[role], names, place) if self._mapping[role] else None
        matches = [name for name in names if plain(name) in self._spellings(role)]
        found = [name for name in matches if plain(name) in _USUAL_NAMES[role]] or matches
        if len(found) > 1:
            _only(plain(found[0]), names, place)  # The same name twice has its own message.
            raise LabError(
                f"{place}: {listed(found)} could each be the column '{role}'. "
                f"Choose with --column {role}=NAME."
            )
        return found[0] if found else None

    def _options(self, names: Sequence[str], place: str) -> tuple[str, ...]:
        if "choices" in self._mapping:
            wanted = self._mapping["choices"]
            parts = [wanted] if wanted in names else wanted.split(",")
            return tuple(_named(part.strip(), names, place) for part in parts)
        lettered = self._lettered(names, place)
        single = None if self._mapping.keys() & set(LETTERS) else self._column("choices", names, place)
        if len(lettered) < 2:
            return (single,) if single else ()
        if single and plain(single) in _USUAL_NAMES["choices"]:
            raise LabError(
                f"{place}: both '{single}' and {listed(lettered)} could hold the options. "
                f"Choose with --column choices={single} or --column choices={','.join(lettered)}."
            )
        return lettered

    def _lettered(self, names: Sequence[str], place: str) -> tuple[str, ...]:
        if zero := [name for name in names if plain(name) in (f"{word}0" for word in _OPTION_WORDS)]:
            raise LabError(
                f"{place}: option columns start at '{zero[0]}'. List them with --column choices={zero[0]},..."
            )
        found: list[str] = []
        while len(found) < len(LETTERS) and (name := self._column(LETTERS[len(found)], names, place)):
            found.append(name)
        for distance, letter in enumerate(LETTERS[len(found) + 1 :]):
            expected = letter in self._mapping or (found and distance == 0)
            if expected and (stray := self._column(letter, names, place)):
                raise LabError(
                    f"{place}: there is a column '{stray}' but none for option {LETTERS[len(found)]}. "
                    "Correct the header, or list the options' columns with --column choices=NAME,NAME,..."
                )
        return tuple(found)

    def _right_and_wrong(self, names: Sequence[str], place: str) -> tuple[str, ...]:
        """Find a right-answer column and wrong-answer columns, as GPQA and SciQ have them."""
        free = [name for name in names if plain(name) not in self._taken]
        wrong = [name for name in free if _WRONG.fullmatch(plain(name))]
        # TruthfulQA's CSV has both 'Best Incorrect Answer' and 'Incorrect Answers', which repeats it.
        wrong = [name for name in wrong if plain(name).startswith("best")] or wrong
        if not wrong:
            return ()
        if "answer" in self._mapping:
            return (_named(self._mapping["answer"], names, place), *wrong)
        right = [name for name in free if _RIGHT.fullmatch(plain(name))]
        if len(right) != 1:
            raise LabError(
                f"{place}: it is not clear which column holds the right answer that goes with "
                f"{listed(wrong)}. Name it with --column answer=NAME."
            )
        return (right[0], *wrong)

    def _right(self, options: Sequence[str]) -> str | None:
        """Find the option column that is also the answer, or is named as right among wrong ones."""
        if len(options) < 2:
            return None
        if mapped := [name for name in options if plain(name) == plain(self._mapping.get("answer", ""))]:
            return mapped[0]
        others = [name for name in options if not _WRONG.fullmatch(plain(name))]
        return others[0] if len(others) == 1 and _RIGHT.fullmatch(plain(others[0])) else None


def checked_mapping(mapping: Mapping[str, str]) -> dict[str, str]:
    """Spell each of our names one way, and refuse an entry that could have no effect."""
    roles = {role.lower(): role for role in _USUAL_NAMES} | {"options": "choices"}
    checked: dict[str, str] = {}
    for given, name in mapping.items():
        role = roles.get(plain(given))
        if role is None:
            raise LabError(
                f"'{given}' is not a column that can be mapped; our name comes first, as in "
                f"question=Prompt. {suggestion(given, _USUAL_NAMES)}"
            )
        if role in checked:
            raise LabError(f"--column names the column '{role}' twice. Keep one.")
        if not isinstance(name, str) or (not name and role not in ("passage", "subject", "id")):
            raise LabError(f"--column {given} needs a column's name, or several joined by commas.")
        checked[role] = name
    if "choices" in checked and (letters := checked.keys() & set(LETTERS)):
        raise LabError(f"--column choices and --column {min(letters)} both name options. Keep one of them.")
    return checked


def _only(spelling: str, names: Sequence[str], place: str) -> str | None:
    matches = [name for name in names if plain(name) == spelling]
    if len(matches) > 1:
        raise LabError(f"{place}: {listed(matches)} are the same name. Rename or remove all but one.")
    return matches[0] if matches else None


def _named(wanted: str, names: Sequence[str], place: str) -> str:
    exact = [name for name in names if name.strip() == wanted]
    name = exact[0] if len(exact) == 1 else _only(plain(wanted), names, place)
    if name is None:
        raise LabError(f"{place}: no column '{wanted}' among {listed(names)}. Correct the column mapping.")
    return name
