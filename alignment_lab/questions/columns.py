"""Which columns of a user's file hold the question, the options and the answer."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from alignment_lab.errors import LabError, suggestion
from alignment_lab.questions.cells import excerpt
from alignment_lab.questions.question import LETTERS

_OPTION_WORDS = ("option", "choice", "answer")
_SPELLINGS = {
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


@dataclass(frozen=True)
class Columns:
    """The file's own name for each part of a question; None where it has no such column."""

    question: str
    options: tuple[str, ...]
    """One column an option, or a single column that holds them all."""
    answer: str | None
    passage: str | None
    subject: str | None
    id: str | None
    unnamed: str | None
    """A column without a name right after the options: whatever it holds may be one more."""


def plain(name: str) -> str:
    """A name without case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name.strip()


class ColumnFinder:
    """Finds columns by their usual names, or by those in the user's mapping."""

    def __init__(self, mapping: Mapping[str, str], labelled: bool) -> None:
        roles = {role.lower(): role for role in _SPELLINGS} | {"options": "choices"}
        for role in mapping:
            if plain(role) not in roles:
                raise LabError(
                    f"'{role}' is not a column that can be mapped; our name comes first, as in "
                    f"question=Prompt. {suggestion(role, _SPELLINGS)}"
                )
        self._mapping = {roles[plain(role)]: name for role, name in mapping.items()}
        self._labelled = labelled
        self._taken = {plain(part) for name in mapping.values() for part in (name, *name.split(","))}
        self._found: dict[tuple[str, ...], Columns] = {}

    def is_header(self, names: Sequence[str]) -> bool:
        present = set(map(plain, names))
        choices = self._mapping.get("choices", "").split(",")[0]
        options = [*self._spellings("choices"), *self._spellings("A"), plain(choices)]
        return not present.isdisjoint(self._spellings("question")) and not (present - {""}).isdisjoint(
            options
        )

    def find(self, names: tuple[str, ...], place: str) -> Columns:
        if names not in self._found:
            question, options = self._required("question", names, place), self._options(names, place)
            after = names[names.index(options[-1]) + 1 :]
            self._found[names] = Columns(
                question=question,
                options=options,
                unnamed=after[0] if after and not after[0].strip() else None,
                answer=self._required("answer", names, place) if self._labelled else None,
                passage=self._optional("passage", names, place),
                subject=self._optional("subject", names, place),
                id=self._optional("id", names, place),
            )
        return self._found[names]

    def _spellings(self, role: str) -> list[str]:
        if role in self._mapping:
            return [plain(self._mapping[role])]
        return [spelling for spelling in _SPELLINGS[role] if spelling not in self._taken]

    def _optional(self, role: str, names: Sequence[str], place: str) -> str | None:
        if role in self._mapping:
            return _named(self._mapping[role], names, place)
        matches = (_only(spelling, names, place) for spelling in self._spellings(role))
        found = [name for name in matches if name is not None]
        if len(found) > 1:
            raise LabError(
                f"{place}: {_listed(found)} could each be the column '{role}'. "
                f"Choose with --column {role}=NAME."
            )
        return found[0] if found else None

    def _required(self, role: str, names: Sequence[str], place: str) -> str:
        name = self._optional(role, names, place)
        if name is None:
            raise LabError(
                f"{place}: no column '{role}' among {_listed(names)}. Give the columns a header, "
                f"or name yours with --column {role}=NAME."
            )
        return name

    def _options(self, names: Sequence[str], place: str) -> tuple[str, ...]:
        if "choices" in self._mapping:
            wanted = self._mapping["choices"]
            parts = [wanted] if wanted in names else wanted.split(",")
            return tuple(_named(part.strip(), names, place) for part in parts)
        lettered = self._lettered(names, place)
        listed = None if "A" in self._mapping else self._optional("choices", names, place)
        if listed and len(lettered) > 1:
            raise LabError(
                f"{place}: both '{listed}' and {_listed(lettered)} could hold the options. "
                f"Choose with --column choices={listed} or --column choices={','.join(lettered)}."
            )
        if not listed and len(lettered) < 2:
            raise LabError(
                f"{place}: no columns 'A', 'B', ... or 'choices' among {_listed(names)}. "
                "Name those that hold the options with --column choices=NAME,NAME,..."
            )
        return (listed,) if listed else lettered

    def _lettered(self, names: Sequence[str], place: str) -> tuple[str, ...]:
        if zero := [name for name in names if plain(name) in (f"{word}0" for word in _OPTION_WORDS)]:
            raise LabError(
                f"{place}: option columns start at '{zero[0]}'. List them with --column choices={zero[0]},..."
            )
        found: list[str] = []
        while len(found) < len(LETTERS) and (name := self._optional(LETTERS[len(found)], names, place)):
            found.append(name)
        following = LETTERS[len(found) + 1 : len(found) + 2]
        if found and following and (stray := self._optional(following, names, place)):
            raise LabError(
                f"{place}: there is a column '{stray}' but none for option {LETTERS[len(found)]}. "
                "Correct the header, or list the options' columns with --column choices=NAME,NAME,..."
            )
        return tuple(found)


def _only(spelling: str, names: Sequence[str], place: str) -> str | None:
    matches = [name for name in names if plain(name) == spelling]
    if len(matches) > 1:
        raise LabError(f"{place}: {_listed(matches)} are the same name. Rename or remove all but one.")
    return matches[0] if matches else None


def _named(wanted: str, names: Sequence[str], place: str) -> str:
    exact = [name for name in names if name.strip() == wanted]
    name = exact[0] if len(exact) == 1 else _only(plain(wanted), names, place)
    if name is None:
        raise LabError(f"{place}: no column '{wanted}' among {_listed(names)}. Correct the column mapping.")
    return name


def _listed(names: Sequence[str]) -> str:
    return ", ".join(excerpt(name.strip()) for name in names[:30] if name.strip())
